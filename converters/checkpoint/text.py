"""A checkpoint's tokenizer, chat template and stop tokens."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers
import transformers

from converters.checkpoint.files import loading, read_json
from converters.checkpoint.gguf.model import GgufModel
from converters.checkpoint.source import Source
from litert_executor.errors import Error
from litert_executor.text.chat_template import ChatTemplate

_SAMPLE_TEXT = (
    "It's 10:45,  and they'RE   12345 km away.\n\n\tdef f(x_1):\r\n    return  3.14 "
    "# naïve cafe\u0301, 東京, Привет 🙂 \n"
)
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "get_time",
        "description": "Tells the time.",
        "parameters": {"type": "object", "properties": {}},
    },
}
_HELLO = {"role": "user", "content": "Hello"}
_MARKED_REPLY = {"role": "assistant", "content": "8c1d5e"}  # easy to find again in the rendered text


@dataclasses.dataclass(frozen=True)
class Text:
    """All that turns messages into the model's tokens, and that ends a reply."""

    tokenizer: Any  # transformers'
    chat_template: str | None
    eos_tokens: tuple[int, ...]  # those that end transformers' `generate`

    @classmethod
    def load(cls, source: Source, eos_token_id: int | Iterable[int] | None) -> Self:
        """Reads the tokenizer and the chat template. `eos_token_id` is the generation config's."""
        if source.gguf:
            tokenizer = _gguf_tokenizer(source.gguf)
            template = _one_template(tokenizer.chat_template)
        else:
            tokenizer = _load_tokenizer(source.tokenizer_folder)
            template = _load_template(tokenizer, source.tokenizer_folder)
        if template is None and source.tokenizer_folder != source.folder:
            template = _load_template(_load_tokenizer(source.folder), source.folder)
        if template:
            ChatTemplate(template, {})  # refuses a broken template now, and not at every load
        eos = tokenizer.eos_token_id if eos_token_id is None else eos_token_id
        return cls(tokenizer, template, (eos,) if isinstance(eos, int) else tuple(eos or ()))

    def tokenizer_json(self) -> bytes:
        description = json.loads(self.tokenizer.backend_tokenizer.to_str())
        return json.dumps(description | {"truncation": None, "padding": None}, ensure_ascii=False).encode()

    def special_tokens(self) -> dict[str, str]:
        return {name: text for name, text in self.tokenizer.special_tokens_map.items() if isinstance(text, str)}

    def start_token(self) -> int | None:
        """Returns the token that the tokenizer puts before every text, if there is one."""
        start = self.tokenizer.bos_token_id
        return start if self.tokenizer("")["input_ids"][:1] == [start] else None

    def stop_tokens(self) -> list[int]:
        """Returns the EOS tokens, and the token that the template writes after a reply, which some configs omit."""
        conversation = self.render([_HELLO, _MARKED_REPLY], opens_reply=False) or ""
        after_reply = conversation.partition(_MARKED_REPLY["content"])[2].lstrip()
        added_tokens = {token.content: id_ for id_, token in self.tokenizer.added_tokens_decoder.items()}
        longest_match = max(filter(after_reply.startswith, added_tokens), key=len, default=None)
        end_of_turn = [] if longest_match is None else [added_tokens[longest_match]]
        return list(dict.fromkeys([*self.eos_tokens, *end_of_turn]))

    def render(self, messages: Sequence[Mapping[str, str]], *, opens_reply: bool) -> str | None:
        """Applies the chat template, with a sample tool if it needs one. Returns None if it is absent or refuses."""
        if self.chat_template:
            for tools in (None, [_SAMPLE_TOOL]):
                with contextlib.suppress(Error):
                    template = ChatTemplate(self.chat_template, self.special_tokens())
                    return template.render(messages, tools, opens_reply=opens_reply)
        return None

    def sample_prompt(self) -> str | None:
        """Renders one plain message from the user."""
        return self.render([_HELLO], opens_reply=True)


def _load_tokenizer(folder: Path) -> Any:
    """Loads transformers' tokenizer, and makes it split text as tokenizer.json does.

    transformers builds the class that tokenizer_config.json names, whose own rules may differ from the file's.
    """
    with loading(f"The tokenizer in {folder}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise Error(f"The tokenizer in {folder} has no tokenizer.json form, which a bundle needs. Add that file.")
        path = folder / "tokenizer.json"
        if not path.is_file():
            return tokenizer
        from_file = tokenizers.Tokenizer.from_file(str(path))
        if _round_trip(tokenizer.backend_tokenizer) != _round_trip(from_file):
            for component in ("normalizer", "pre_tokenizer", "model", "decoder"):
                setattr(tokenizer.backend_tokenizer, component, getattr(from_file, component))
        if _round_trip(tokenizer.backend_tokenizer) != _round_trip(from_file):
            raise Error(f"The added tokens in {folder}'s tokenizer_config.json do not fit {path.name}. Restore both.")
    return tokenizer


def _gguf_tokenizer(model: GgufModel) -> Any:
    with loading(f"The tokenizer in {model.file.path}"):
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=model.vocabulary.tokenizer(),
            chat_template=model.vocabulary.chat_template(),
            **model.vocabulary.named_tokens(),
        )


def _round_trip(tokenizer: Any) -> tuple[list[int], str] | None:
    """Returns the sample text's tokens and their decoded text, or None if the tokenizer fails on it."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    try:
        tokens = tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False).ids
    except Exception:  # tokenizers raises no narrower type, as when the class expects an <unk> that the file lacks
        return None
    return tokens, tokenizer.decode(tokens)


def _load_template(tokenizer: Any, folder: Path) -> str | None:
    template = tokenizer.chat_template
    processor_file = folder / "chat_template.json"  # where a multimodal model may keep it
    if not template and processor_file.is_file():
        template = read_json(processor_file).get("chat_template")
    return _one_template(template)


def _one_template(template: object) -> str | None:
    """Returns the chat template. Named templates become one, which chooses among them as transformers does."""
    if not isinstance(template, dict):
        return template if template and isinstance(template, str) else None

    # Jinja drops a template's last newline, and would drop whitespace beside these tags but for the plus signs.
    usable = [template[name].removesuffix("\n") for name in ("tool_use", "default") if name in template]
    if not usable:
        raise Error(f"The checkpoint has chat templates {sorted(template)} but none named 'default'. Name one so.")
    if len(usable) == 1:
        return usable[0] + "\n"
    return "{% if tools +%}" + usable[0] + "{%+ else +%}" + usable[1] + "{%+ endif %}"
