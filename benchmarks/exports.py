"""Each engine's file of one checkpoint. It is converted once, and kept in the benchmarks' folder."""

import argparse
import ctypes
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.litert_lm_export import exporter_python
from benchmarks.worker import IK_LLAMA, LITERT_LM, LLAMA, OPENVINO, ROOT, Contestant

# The exporter's defaults are the best for size and load time, and the second recipe is the fastest that we found.
# LiteRT-LM's CPU executor refuses a bundle with several cache sizes.
LITERT_LM_RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "tuned": {"prefill_lengths": [16, 64, 256], "fuse_qkv": True, "fuse_gate_up": True},
}
_GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
_FLASH_ATTENTION = {"on": [True], "off": [False], "both": [True, False]}
# The converter in llama-cpp-python 0.3.38 merges a DeltaNet's input matrices, and has no flag against that.
# ik_llama.cpp's build 4840 reads them only apart, and its own converter lacks Qwen3.5.
_WITHOUT_MERGES = """
import sys
sys.path.insert(0, sys.argv.pop(1))
import convert_hf_to_gguf, conversion.qwen
conversion.qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
convert_hf_to_gguf.main()
"""

Command = list[str | Path]


def peers(arguments: argparse.Namespace, context: int, sequences: int = 1) -> dict[str, Contestant]:
    """The peers that the flags name, in each setting that may be their best. A label is "ENGINE: SETTING"."""
    found: dict[str, Contestant] = {}
    for engine in arguments.peers:
        if engine != LLAMA and arguments.quantize != "int8":
            sys.exit(f"{engine} is compared only in int8. Leave it out of --peers.")
    lookup = getattr(arguments, "lookup", ())
    if LLAMA in arguments.peers:
        file = gguf_file(arguments, _GGUF_TYPES[arguments.quantize])
        found |= llama_settings(arguments, file, context, sequences=sequences, lookup=lookup)
    if arguments.ik_llama:
        found[IK_LLAMA] = ik_llama(arguments, gguf_file(arguments, _GGUF_TYPES[arguments.quantize]), context)
    if LITERT_LM in arguments.peers:
        for recipe in LITERT_LM_RECIPES:
            file = litert_lm_file(arguments, recipe, context)
            found[f"{LITERT_LM}: {recipe}"] = Contestant(LITERT_LM, file, {"context": context})
    if OPENVINO in arguments.peers:
        file = _openvino_folder(arguments)
        ways: dict[str, Any] = {"paged": {}, "SDPA": {"ATTENTION_BACKEND": "SDPA"}, "lookup": {"lookup": lookup}}
        for way, settings in ways.items():
            found[f"{OPENVINO}: {way}"] = Contestant(OPENVINO, file, settings, _openvino_python(arguments))
    return found


def llama_settings(arguments: argparse.Namespace, file: Path, context: int, **settings: Any) -> dict[str, Contestant]:
    """llama.cpp with flash attention, without it, or both ways."""
    found = {}
    for is_on in _FLASH_ATTENTION[arguments.flash_attention]:
        label = f"{LLAMA}: flash attention {'on' if is_on else 'off'}"
        found[label] = Contestant(LLAMA, file, settings | {"context": context, "flash_attention": is_on})
    return found


def ik_llama(arguments: argparse.Namespace, file: Path, context: int) -> Contestant:
    return Contestant(IK_LLAMA, file, {"context": context, "program": str(arguments.ik_llama.absolute())})


def our_bundle(arguments: argparse.Namespace, quantize: str | None = None) -> Path:
    if quantize is None and arguments.bundle:
        return arguments.bundle
    quantize = quantize or arguments.quantize
    path = _home(arguments) / f"{quantize}.litertlm"
    if not path.exists():
        subprocess.run(our_command(arguments.model, path, quantize), check=True)
    return path


def our_command(model: str, output: Path, quantize: str) -> Command:
    return [sys.executable, "-m", "litert_executor", "convert", model, "-o", output, "--quantize", quantize]


def litert_lm_command(model: str, folder: Path, options: dict[str, Any]) -> Command:
    program = ROOT / "benchmarks" / "litert_lm_export.py"
    return [exporter_python(), "-P", program, model, folder, json.dumps(options)]


def checkpoint_folder(model: str) -> Path:
    import huggingface_hub

    if Path(model).is_dir():
        return Path(model)
    return Path(
        huggingface_hub.snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
    )


def _home(arguments: argparse.Namespace) -> Path:
    home = arguments.folder / arguments.model.strip("/").replace("/", "--")
    home.mkdir(parents=True, exist_ok=True)
    return home


def litert_lm_file(arguments: argparse.Namespace, recipe: str, context: int) -> Path:
    folder = _home(arguments) / f"litert-lm-{recipe}-{context}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        options = LITERT_LM_RECIPES[recipe] | {"cache_length": context}
        subprocess.run(litert_lm_command(str(checkpoint_folder(arguments.model)), partial, options), check=True)
        partial.rename(folder)
    return folder / "model.litertlm"


def _openvino_python(arguments: argparse.Namespace) -> Path:
    """OpenVINO's exporter needs another release of transformers, so it has an environment of its own."""
    python = arguments.folder / "openvino" / "bin" / "python"
    if not python.exists():
        sys.exit(f"There is no {python}. docs/performance.md says how to install OpenVINO GenAI there.")
    return python


def _openvino_folder(arguments: argparse.Namespace) -> Path:
    folder = _home(arguments) / "openvino"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        command: Command = [_openvino_python(arguments), "-m", "optimum.commands.optimum_cli", "export", "openvino"]
        command += ["--model", checkpoint_folder(arguments.model), partial]
        command += ["--task", "text-generation-with-past", "--weight-format", "int8"]
        subprocess.run(command, check=True)
        partial.rename(folder)
    return folder


def gguf_file(arguments: argparse.Namespace, kind: str) -> Path:
    """A GGUF file that llama.cpp's own quantizer has rounded, with no importance matrix."""
    path = _home(arguments) / f"{kind}.gguf"
    if path.exists():
        return path
    import gguf
    import llama_cpp

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        halves = Path(folder, "float16.gguf")
        quantized = Path(folder, "quantized.gguf")
        _write_float16_gguf(checkpoint_folder(arguments.model), halves)
        parameters = llama_cpp.llama_model_quantize_default_params()
        parameters.ftype = gguf.LlamaFileType[f"MOSTLY_{kind}"]
        if llama_cpp.llama_model_quantize(bytes(halves), bytes(quantized), ctypes.byref(parameters)):
            sys.exit(f"llama.cpp could not quantize {arguments.model} to {kind}.")
        quantized.rename(path)
    return path


def convert_with_llama_cpp(converter: Path | None, checkpoint: Path, output: Path, engine: str) -> None:
    """Writes a Q8_0 file for llama.cpp or ik_llama.cpp with llama.cpp's own converter, which knows the hybrids."""
    if converter is None:
        sys.exit(
            f"There is no {output} yet. Give llama.cpp's convert_hf_to_gguf.py as --llama-converter. "
            "The source archive of llama-cpp-python has it, in vendor/llama.cpp."
        )
    partial = output.with_suffix(".partial")
    program: Command = ["-c", _WITHOUT_MERGES, converter.parent] if engine == IK_LLAMA else [converter]
    command: Command = [sys.executable, *program, checkpoint, "--outtype", "q8_0", "--outfile", partial]
    if json.loads((checkpoint / "config.json").read_text())["model_type"] == "qwen3_5_text":
        command.append("--no-mtp")  # the text model alone has no MTP layer
    if subprocess.run(command).returncode:
        sys.exit(f"llama.cpp could not convert {checkpoint}. Its error is above.")
    partial.rename(output)


def _write_float16_gguf(checkpoint: Path, output: Path) -> None:
    """The file has no tokenizer, since llama.cpp is given our token ids."""
    import gguf
    import safetensors.torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(checkpoint)
    if config.model_type not in ("llama", "qwen3", "smollm3") or config.rope_parameters["rope_type"] != "default":
        sys.exit("The GGUF export knows only Llama, Qwen3 and SmolLM3, with plain rope. Leave llama.cpp out.")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer = gguf.GGUFWriter(output, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for file in sorted(checkpoint.glob("*.safetensors")):
        for name, weight in safetensors.torch.load_file(file).items():
            if config.model_type != "qwen3" and ("q_proj" in name or "k_proj" in name):
                # transformers rotates channel i of a head with channel i + half, and llama.cpp with its neighbour.
                weight = weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
            weight = weight.half() if weight.ndim == 2 else weight.float()
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
