"""A GGUF file's tokenizer, chat templates and stop tokens. It needs no torch.

A file lists its tokens, and only names the rules that split a text before they are merged. Those rules are here.
"""

from typing import Any, NamedTuple

import tokenizers
from gguf import TokenType
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from converters.checkpoint.gguf.container import GgufFile
from litert_executor.errors import Error
from litert_executor.text.tokenizer import BRACKETED

_SPACE = "▁"  # SentencePiece's
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)|\s+"
_QWEN35 = rf"{_CONTRACTION}|{_BEFORE_WORD}[\p{{L}}\p{{M}}]+|{_DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"


def _by_word(number: str) -> str:
    """GPT-4's pattern, with this one for numbers."""
    return rf"{_CONTRACTION}|{_BEFORE_WORD}\p{{L}}+|{number}|{_SYMBOLS}[\r\n]*|{_WHITESPACE}"


def _by_case(number: str, word_end: str = "") -> str:
    """GPT-4o's pattern, which also splits camelCase."""
    words = f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{word_end}|{_BEFORE_WORD}{_UPPER}+{_LOWER}*{word_end}"
    return rf"{words}|{number}|{_SYMBOLS}[\r\n/]*|{_WHITESPACE}"


class _PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before has left
    ignores_merges: bool = False  # a piece that is in the vocabulary is one token, whatever the merges say
    adds_start: bool = False  # unless the file says otherwise
    composes: bool = False  # to Unicode's NFC, which only newer files record


_PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 phi-2 mpt olmo granite-docling trillion mellum": _PreTokenizer((_GPT2,)),
        "smollm starcoder refact command-r minerva-7b": _PreTokenizer((_DIGIT, _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": _PreTokenizer(
            (_by_word(_THREE_DIGITS),), ignores_merges=True, adds_start=True
        ),
        "dbrx smaug-bpe": _PreTokenizer((_by_word(_THREE_DIGITS),)),
        "qwen2 deepseek-r1-qwen": _PreTokenizer((_by_word(_DIGIT),), composes=True),
        "megrez kormo": _PreTokenizer((_by_word(_DIGIT),)),
        "qwen35": _PreTokenizer((_QWEN35,), composes=True),
        "minicpm5": _PreTokenizer((_THREE_DIGITS, _by_word(r"\p{N}+")), ignores_merges=True),
        "tekken pixtral": _PreTokenizer((_by_case(_DIGIT),), ignores_merges=True, adds_start=True),
        "gpt-4o": _PreTokenizer((_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),)),
    }.items()
    for name in names.split()
}
_NAMED_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file has no generation_config.json, and mostly just one of its stop tokens. As llama.cpp does, we know the rest.
_STOP_TEXTS = (
    *("<|endoftext|>", "<|im_end|>", "<|end|>"),
    *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),  # Llama 3's
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma's
)
# These are special in Gemma's own tokenizers, but not in every file.
_GEMMA_MARKERS = (
    *("<start_of_turn>", "<|turn>", "<|channel>", "<channel|>"),
    *("<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'),
)
_PHI3_KEEPS_WHITESPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


class Vocabulary:
    """The constructor refuses a tokenizer that we cannot rebuild. `rows` are those of the model's embeddings."""

    def __init__(self, file: GgufFile, rows: int) -> None:
        self._metadata = file.metadata
        model = self._get("model")
        pre_tokenizer = self._get("pre")
        remedy = "Convert the checkpoint that it was made from."
        if model not in ("gpt2", "llama", "gemma4"):
            raise Error(f"{file.path} has the tokenizer model {model!r}, which is not supported. {remedy}")
        self._is_byte_level = model == "gpt2" and pre_tokenizer != "gemma4"
        if self._is_byte_level and pre_tokenizer not in _PRE_TOKENIZERS:
            raise Error(
                f"{file.path} names the pre-tokenizer {pre_tokenizer!r}, whose rules we do not know, so prompts would "
                f"get the wrong tokens. {remedy}"
            )
        for option in ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"):
            if self._get(option):
                raise Error(f"{file.path} sets tokenizer.ggml.{option}, which is not supported. {remedy}")
        for key in ("tokens", "scores" if model == "llama" else "merges"):
            if not isinstance(self._get(key), list):
                raise Error(f"{file.path} lacks the list tokenizer.ggml.{key}. {remedy}")

        self._tokens: list[str] = self._get("tokens")
        self._types: list[int] = self._get("token_type") or [TokenType.NORMAL] * len(self._tokens)
        if len(self._types) != len(self._tokens):
            raise ValueError(f"it has {len(self._tokens):,} tokens, and types for {len(self._types):,}")
        # Unused tokens at the end only pad the vocabulary to the embeddings' size.
        size = 1 + max(index for index, kind in enumerate(self._types) if kind != TokenType.UNUSED)
        self._ids = {token: index for index, token in enumerate(self._tokens[:size])}
        if len(self._ids) != size or size > rows:
            raise ValueError(f"it has {size:,} tokens, {len(self._ids):,} different ones, and {rows:,} embeddings")

    def tokenizer(self) -> Any:
        """Builds the `tokenizers.Tokenizer`."""
        tokenizer = self._byte_level() if self._is_byte_level else self._sentencepiece()
        tokenizer.add_tokens(self._added_tokens())

        adds_start = _PRE_TOKENIZERS[self._get("pre")].adds_start if self._is_byte_level else True
        start = self._id_of("bos") if self._get("add_bos_token", adds_start) else None
        if start is not None:
            template = {"id": "start", "ids": [start], "tokens": [self._tokens[start]]}
            tokenizer.post_processor = processors.TemplateProcessing("start $A", special_tokens=[template])
        return tokenizer

    def named_tokens(self) -> dict[str, str]:
        """Returns `bos_token` and its like. Some files name an ordinary token, such as a comma, where there is none."""
        ids = {name: self._id_of(key) for name, key in _NAMED_TOKENS.items()}
        return {
            name: self._tokens[id_]
            for name, id_ in ids.items()
            if id_ is not None and (self._types[id_] != TokenType.NORMAL or BRACKETED.fullmatch(self._tokens[id_]))
        }

    def chat_template(self) -> str | dict[str, str] | None:
        """Returns the one template, or several by their names."""
        keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
        templates = {name: self._metadata[key] for name, key in keys.items() if self._metadata.get(key)}
        return templates if "tool_use" in templates else templates.get("default")

    def generation_config(self) -> dict[str, Any]:
        stops = [*map(self._id_of, ("eos", "eot", "eom")), *map(self._ids.get, _STOP_TEXTS)]
        return {
            "eos_token_id": [stop for stop in dict.fromkeys(stops) if stop is not None],
            "suppress_tokens": self._get("suppress_tokens"),
        }

    def _get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    def _id_of(self, name: str) -> int | None:
        id_ = self._get(f"{name}_token_id")
        return id_ if id_ in range(len(self._ids)) else None  # some files have -1 for none

    def _byte_level(self) -> Any:
        rules = _PRE_TOKENIZERS[self._get("pre")]
        tokenizer = tokenizers.Tokenizer(models.BPE(self._ids, self._merges(), ignore_merges=rules.ignores_merges))
        if self._get("normalizer.nfc", rules.composes):
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rules.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Any:
        has_scores = self._get("model") == "llama"
        unknown = self._tokens[self._types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in self._types else None
        merges = self._merges_by_score() if has_scores else self._merges()
        model = models.BPE(self._ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        tokenizer = tokenizers.Tokenizer(model)

        scheme = self._get("metaspace.prepend_scheme") if self._get("add_space_prefix", has_scores) else "never"
        spaces = normalizers.Replace(" ", _SPACE)
        if scheme == "never":
            tokenizer.normalizer = spaces
        elif scheme:
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        else:  # SentencePiece's own way: a space before the text, and after each special token
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), spaces])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps if scheme == "never" else [*steps, decoders.Strip(" ", 1, 0)])
        return tokenizer

    def _merges(self) -> list[tuple[str, str]]:
        """Returns the file's merges, less those of added tokens, which the file spells in another way."""
        pairs = (merge.partition(" ")[::2] for merge in self._get("merges"))
        return [(left, right) for left, right in pairs if {left, right, left + right} <= self._ids.keys()]

    def _merges_by_score(self) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the token of the highest score. This lists those joins."""
        scores = self._get("scores")
        normal = {token: id_ for token, id_ in self._ids.items() if self._types[id_] == TokenType.NORMAL}
        best_first = sorted(normal, key=lambda token: -scores[normal[token]])
        splits = ((token[:cut], token[cut:]) for token in best_first for cut in range(len(token) - 1, 0, -1))
        return [(left, right) for left, right in splits if left in self._ids and right in self._ids]

    def _added_tokens(self) -> list[Any]:
        """Returns the tokens that are found in a text before it is split."""
        markers = {*_STOP_TEXTS, *_GEMMA_MARKERS, *self.named_tokens().values()}
        is_phi3 = self._metadata["general.architecture"] == "phi3" and not self._is_byte_level
        added = []
        for token, id_ in self._ids.items():
            is_special = self._types[id_] in (TokenType.CONTROL, TokenType.UNKNOWN) or token in markers
            if is_special or self._types[id_] == TokenType.USER_DEFINED:
                strips = is_phi3 and token not in _PHI3_KEEPS_WHITESPACE_AFTER
                added.append(tokenizers.AddedToken(token, rstrip=strips, normalized=False, special=is_special))
        return added
