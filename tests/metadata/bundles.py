"""Gives the tiny Llama's graphs the metadata and the tokenizer of a published bundle."""

import litert_lm
import litert_lm_builder as builder
from google.protobuf import text_format
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import litert_executor as lx
from converters.packing.pack import unpack

Piece = ModelProto.SentencePiece
VOCABULARY = 320
MARKERS = [
    *("<end_of_turn>", "<escape>", "<start_function_call>", "<end_function_call>", "<start_function_response>"),
    *("<end_function_response>", "<start_function_declaration>", "<end_function_declaration>"),
    *("<|turn>", "<turn|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<tool_response|>"),
]
TOKENS = "start_token { token_str: '<bos>' } stop_tokens { token_ids { ids: 1 } }"


def field(number, *contents):
    """A field of a proto, for those that litert-lm-builder does not know yet."""
    content = b"".join(one.encode() if isinstance(one, str) else one for one in contents)
    size = bytes([len(content)] if len(content) < 128 else [len(content) % 128 + 128, len(content) // 128])
    return bytes([number << 3 | 2]) + size + content


def tokenizer(more_pieces=()):
    """As Gemma's, it has <start_of_turn> as token 105. `more_pieces` follow from token 3 on."""
    model = ModelProto()
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.unk_id = 2
    model.normalizer_spec.add_dummy_prefix = model.normalizer_spec.remove_extra_whitespaces = False
    pieces = [("<bos>", Piece.CONTROL), ("<eos>", Piece.CONTROL), ("<unk>", Piece.UNKNOWN)]
    pieces += [(text.replace(" ", "▁"), Piece.USER_DEFINED) for text in (*more_pieces, *MARKERS)]
    letters = ["▁", "\n", "é", *map(chr, range(33, 127)), *map(chr, range(0x4E00, 0x4E00 + VOCABULARY))]
    pieces += [(letter, Piece.NORMAL) for letter in letters]
    pieces.insert(105, ("<start_of_turn>", Piece.USER_DEFINED))
    for text, kind in pieces[:VOCABULARY]:
        model.pieces.add(piece=text, type=kind)
    return model.SerializeToString()


def published(source, folder, metadata="", template=None, *, newer_fields=b"", pieces=()):
    """`metadata` is in protobuf's text format."""
    settings = text_format.Parse(f"{TOKENS} {metadata}", LlmMetadata(jinja_prompt_template=template))
    (folder / "metadata.pb").write_bytes(settings.SerializeToString() + newer_fields)
    (folder / "tokenizer.model").write_bytes(tokenizer(pieces))
    made = builder.LitertLmFileBuilder().add_llm_metadata(str(folder / "metadata.pb"))
    made.add_sentencepiece_tokenizer(str(folder / "tokenizer.model"))
    bundle = lx.Bundle.open(source)
    for section, path in unpack(bundle, [name for name in bundle.graphs() if "mtp" not in name], folder).items():
        made.add_tflite_model(str(path), builder.TfLiteModelType(section))
    with (folder / "published.litertlm").open("wb") as file:
        made.build(file)
    return folder / "published.litertlm"


class Tool(litert_lm.Tool):
    def __init__(self, definition):
        self.definition = definition

    def get_tool_description(self):
        return self.definition

    def execute(self, param):
        return {"temp": 21}
