"""GGUF files for the tests.

llama.cpp's convert_hf_to_gguf.py, as llama-cpp-python 0.3.38 has it, wrote those in data/gguf from tiny random
checkpoints in bfloat16, with `families.ascii_tokenizer`. Those named `_fused` were written with --fuse-qkv. For each,
logits.safetensors has what transformers computes from the checkpoint itself, for the last of its `tokens`.
"""

import gguf

from tests.tiny import STORED

FOLDER = STORED / "gguf"
SPLIT = ("qwen3-00001-of-00002.gguf", "qwen3-00002-of-00002.gguf")


def rewritten(path, changes=None, tensors=None, source="llama.gguf"):
    """Writes a stored file again, with changes to its metadata and tensors. A value of None removes one.

    A tensor is given as its array and its ggml type.
    """
    reader = gguf.GGUFReader(FOLDER / source)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    metadata |= changes or {}
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, tensor in (stored | (tensors or {})).items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
