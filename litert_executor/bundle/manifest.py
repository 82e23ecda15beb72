"""Our own section of a bundle: what LiteRT-LM's metadata has no field for."""

import dataclasses
import json
from collections.abc import Sequence

from drafters.errors import Error

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Manifest:
    source: str  # the checkpoint's name
    fingerprint: str  # of its weights, whatever their sharding
    quantize: str
    chat_template: str | None  # as the checkpoint has it
    special_tokens: dict[str, str]  # the template's variables, such as bos_token
    graphs: Sequence[str] = ()  # the sections with a graph, so that the loss of an optional one shows
    mtp_tokens: list[int] | None = None  # the reduced vocabulary of the MTP drafter, if there is one
    format_version: int = FORMAT_VERSION

    def to_bytes(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Manifest":
        fields = json.loads(data)
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise Error(
                f"The bundle has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                "Upgrade litert-executor."
            )
        return cls(**{field.name: fields[field.name] for field in dataclasses.fields(cls) if field.name in fields})
