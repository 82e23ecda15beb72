"""The SentencePiece tokenizer of a bundle from LiteRT-LM's exporter."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from litert_executor.text.tokenizer import BRACKETED, Tokenizer

_Piece = sentencepiece_model_pb2.ModelProto.SentencePiece
# sentencepiece 0.2.2 and later refuse a NUL in a piece, which a vocabulary that was converted from byte-level BPE has.
_IN_PLACE_OF_NUL = "\ufdd0NUL\ufdd0"


class SentencePieceTokenizer(Tokenizer):
    """A tokenizer from a SentencePiece model.

    As in LiteRT-LM, a control piece such as `</s>` is never read from text, but a marker such as `<end_of_turn>` is.
    """

    def __init__(self, model: bytes, markup: str) -> None:
        """The model does not say which user-defined pieces are markers. Those in brackets that `markup` uses count."""
        self._model = sentencepiece_model_pb2.ModelProto.FromString(model)
        special_tokens = {}
        for token, piece in enumerate(self._model.pieces):
            if "\0" in piece.piece:
                piece.piece = piece.piece.replace("\0", _IN_PLACE_OF_NUL)
            is_marker = piece.type == _Piece.USER_DEFINED and BRACKETED.fullmatch(piece.piece)
            if piece.type == _Piece.CONTROL or (is_marker and piece.piece in markup):
                special_tokens[token] = piece.piece
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=self._model.SerializeToString())
        super().__init__(special_tokens)

    def decode(self, tokens: Sequence[int], *, with_special: bool = False) -> str:
        if not with_special:
            return self._processor.decode(list(filter(self.has_text, tokens))).replace(_IN_PLACE_OF_NUL, "\0")
        runs = itertools.groupby(tokens, self.special_tokens.__contains__)
        return "".join("".join(map(self.spelling, run)) if special else self.decode(list(run)) for special, run in runs)

    def has_text(self, token: int) -> bool:
        return token not in self.special_tokens and token < len(self._processor)

    def _piece(self, token: int) -> str:
        return self._model.pieces[token].piece

    def _encode(self, text: str, add_start: bool, *, aliased: bool) -> list[int]:
        if not aliased:
            return self._processor.encode(text)
        for token, special in self.special_tokens.items():
            if self._model.pieces[token].type == _Piece.CONTROL:
                text = text.replace(self._alias(special), special)
        return self._aliased.encode(text)

    @functools.cached_property
    def _aliased(self) -> Any:
        """A copy of the processor that knows markers only by their aliases."""
        model = sentencepiece_model_pb2.ModelProto()
        model.CopyFrom(self._model)
        for token, special in self.special_tokens.items():
            if model.pieces[token].type == _Piece.USER_DEFINED:
                model.pieces[token].piece = self._alias(special)
        return sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
