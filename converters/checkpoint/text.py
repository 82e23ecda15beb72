"""A checkpoint's tokenizer, chat template and stop tokens."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from converters.checkpoint.files import loading, read_json
from converters.checkpoint.source import Source
from litert_executor.errors import Error
from litert_executor.text.chat_template import ChatTemplate

_SAMPLE = (
    "It's 10:45,  and they'RE   12345 km away.\n\n\tdef f(x_1):\r\n    return  3.14 "
    "# naïve cafe\u0301, 東京, Привет 🙂 \n"
)
_SPLITTING = ("normalizer", "pre_tokenizer", "model", "decoder")  # the parts of a tokenizer that split and join text
_TOOL = {"name": "get_time", "description": "Tells the time.", "parameters": {"type": "object", "properties": {}}}
_REPLY = "8c1d5e"  # is found again in the template's text


@dataclasses.dataclass(frozen=True)
class Text:
    tokenizer: Any  # transformers'
    chat_template: str | None
    named_stops: tuple[int, ...]  # those that end transformers' `generate`

    @classmethod
    def load(cls, source: Source, stops: int | Iterable[int] | None) -> "Text":
        """Reads the tokenizer and the chat template. `stops` are the generation config's."""
        tokenizer = _tokenizer(source.tokenizer_folder)
        template = _template(tokenizer, source.tokenizer_folder)
        if template is None and source.tokenizer_folder != source.folder:
            template = _template(_tokenizer(source.folder), source.folder)
        stops = tokenizer.eos_token_id if stops is None else stops
        text = cls(tokenizer, template, (stops,) if isinstance(stops, int) else tuple(stops or ()))
        if template:
            ChatTemplate(template, {})  # refuse a broken one now, not at every load
        return text

    def tokenizer_json(self) -> str:
        description = json.loads(self.tokenizer.backend_tokenizer.to_str())
        return json.dumps(description | {"truncation": None, "padding": None}, ensure_ascii=False)

    def special_tokens(self) -> dict[str, str]:
        return {name: text for name, text in self.tokenizer.special_tokens_map.items() if isinstance(text, str)}

    def start_token(self) -> int | None:
        """The token that the tokenizer puts before any text."""
        start = self.tokenizer.bos_token_id
        return start if self.tokenizer("")["input_ids"][:1] == [start] else None

    def stop_tokens(self) -> list[int]:
        """The stop tokens, with the one that the template writes after a reply, which some configs forget."""
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _REPLY}]
        ending = (self.rendered(messages, opens_reply=False) or "").partition(_REPLY)[2].lstrip()
        added = {token.content: id_ for id_, token in self.tokenizer.added_tokens_decoder.items()}
        ends = [added[content] for content in sorted(filter(ending.startswith, added), key=len)]
        return list(dict.fromkeys([*self.named_stops, *ends[-1:]]))

    def rendered(self, messages: Sequence[Mapping[str, str]], *, opens_reply: bool) -> str | None:
        """A sample of the template's text, with a tool if it cannot do without. None if it gives none."""
        for tools in (None, [{"type": "function", "function": _TOOL}]) if self.chat_template else ():
            try:
                template = ChatTemplate(self.chat_template or "", self.special_tokens())
                return template.render(messages, tools, opens_reply=opens_reply)
            except Error:
                continue
        return None


def _tokenizer(folder: Path) -> Any:
    """transformers builds a tokenizer by the class that tokenizer_config.json names, which may not fit the file."""
    with loading(f"The tokenizer in {folder}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise Error(f"The tokenizer in {folder} has no tokenizer.json form, which a bundle needs. Add that file.")
        if not (path := folder / "tokenizer.json").is_file():
            return tokenizer
        own, built = tokenizers.Tokenizer.from_file(str(path)), tokenizer.backend_tokenizer
        if _sampled(built) != _sampled(own):
            for part in _SPLITTING:
                setattr(built, part, getattr(own, part))
        if _sampled(built) != _sampled(own):
            raise Error(f"The added tokens in {folder}'s tokenizer_config.json do not fit {path.name}. Restore both.")
    return tokenizer


def _sampled(tokenizer: Any) -> tuple[list[int], str] | None:
    tokenizer.no_truncation()
    tokenizer.no_padding()
    try:
        tokens = tokenizer.encode(_SAMPLE, add_special_tokens=False).ids
    except Exception:  # all that the library raises, as when the class expects an unknown token that the file lacks
        return None
    return tokens, tokenizer.decode(tokens)


def _template(tokenizer: Any, folder: Path) -> str | None:
    """The chat template. Several with names become one that chooses among them as transformers does."""
    template = tokenizer.chat_template
    if not template and (path := folder / "chat_template.json").is_file():  # where a model with images may keep it
        template = read_json(path).get("chat_template")
    if not isinstance(template, dict):
        return template if template and isinstance(template, str) else None
    # Jinja drops a template's last line end, and would drop blanks beside these tags but for the plus signs.
    usable = [template[name].removesuffix("\n") for name in ("tool_use", "default") if name in template]
    if not usable:
        raise Error(f"The checkpoint has chat templates {sorted(template)} but none named 'default'. Name one so.")
    return "{{% if tools +%}}{}{{%+ else +%}}{}{{%+ endif %}}".format(*usable) if len(usable) == 2 else usable[0] + "\n"
