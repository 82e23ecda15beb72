"""Every tiny model that the tests convert. Parallel workers share them through one folder."""

import dataclasses
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path

import filelock

from converters.checkpoint.source import Source
from converters.convert import Job, convert
from converters.reports import Reports
from drafters.head_file import find_head
from litert_executor.bundle.options import STATIC, ConvertOptions
from tests import chatty, command, families, heads, tiny

# The float model that each comes from, and its quantization.
_QUANTIZED = {
    "int8": ("grouped", "int8"),
    "a16w8": ("grouped", "a16w8"),
    "gemma4 int8": ("gemma4", "int8"),
    "qwen2 int8": ("qwen2", "int8"),
    "qwen3 int8": ("qwen3", "int8"),
    "phi3 int4": ("phi3", "int4"),
    "lfm2 int8": ("lfm2", "int8"),
    "qwen3_5 int4": ("qwen3_5", "int4"),
}
_FOR_EMULATOR = (64, (4,), (16,))  # the context, widths and prefill lengths of "KIND a16w8" and "KIND a16w4"
_WITH_RING = (128, (4,), (16,), (32, 128))  # the same for Gemma, whose sliding layers then have 64 slots
_CHIP = re.compile(r"(.+) (compiled|S[AM]\d+)")  # after any name: for the stand-in, or for a Qualcomm chip


class Catalogue(dict):
    """`grouped` has a trained MTP head, `gemma4` an assistant, and the others have random heads."""

    def __init__(self, folder):
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def __missing__(self, name):
        bundle = self._folder / f"{name.replace(' ', '-')}.litertlm"
        if name == "chatty":
            return self.setdefault(name, self._chatty(bundle))
        source, chip = match.groups() if (match := _CHIP.fullmatch(name)) else (None, None)
        kind, quantize = _QUANTIZED.get(name) or [*name.split(), "none"][:2]
        model = dataclasses.replace(self[source] if source else self._checkpoint(kind), bundle=bundle)
        with filelock.FileLock(f"{bundle}.lock"):
            if source and not bundle.exists():
                flags = ["intel-cpu"] if chip == "compiled" else [chip, "--no-weight-sharing"]
                command.run("compile", self[source].bundle, "-o", bundle, "--soc", *flags)
            elif not bundle.exists():
                (_by_command if name in ("grouped", "a16w8") else convert_in_process)(model, quantize)
        return self.setdefault(name, model)

    def _chatty(self, bundle):
        model = tiny.Converted(self._folder / "chatty", bundle)
        with filelock.FileLock(f"{bundle}.lock"):
            if not bundle.exists():
                chatty.save_checkpoint(model.checkpoint, self._checkpoint("grouped").checkpoint)
                convert_in_process(model, "none", (chatty.CONTEXT, (4, 16), (32,), (chatty.CONTEXT,)))
        return model

    def _checkpoint(self, kind):
        folder = self._folder / kind
        head = self._folder / ("assistant" if kind == "gemma4" else f"{kind}.safetensors")
        with filelock.FileLock(f"{folder}.lock"):
            if not head.exists():
                (tiny if kind in tiny.KINDS else families).save_checkpoint(folder, kind)
                if kind == "gemma4":
                    families.save_assistant(head)
                else:
                    (heads.save_trained_head if kind == "grouped" else heads.save_random_head)(folder, head)
        return tiny.Converted(folder, None, head)


def _by_command(model, quantize):
    flags = ["--quantize", quantize, "--mtp", model.head, *tiny.SHAPE_FLAGS]
    command.run("convert", model.checkpoint, "-o", model.bundle, *flags)


def convert_in_process(model, quantize, shapes=None, **more):
    """Quicker than the command: it imports nothing anew, and makes fewer shapes. Returns what it reported."""
    sizes = (
        tiny.CACHE_SIZES
        if model.checkpoint.name in tiny.KINDS
        else tiny.CACHE_SIZES[1 if model.checkpoint.name.startswith("gemma") else 2 :]
    )
    for_npu = _WITH_RING if model.checkpoint.name.startswith("gemma") else _FOR_EMULATOR
    shapes = shapes or (for_npu if quantize in STATIC else (tiny.CONTEXT, (4, 16), tiny.PREFILL_LENGTHS, sizes))
    options = ConvertOptions(quantize, *shapes, mtp=str(model.head or "none"), **more)
    (scratch := model.bundle.with_suffix(".scratch")).mkdir(exist_ok=True)
    job = Job(scratch / "output", find_head(options.mtp), [], Reports(reports := io.StringIO()))
    convert(Source(model.checkpoint), model.checkpoint.name, options, job)
    job.output.replace(model.bundle)
    shutil.rmtree(scratch)
    return reports.getvalue()


if __name__ == "__main__":  # for Bazel, whose test targets all unpack the one archive that this writes
    with tempfile.TemporaryDirectory() as temporary:
        catalogue = Catalogue(Path(temporary))
        for wanted in (*tiny.KINDS, *families.FAMILIES, *_QUANTIZED, "chatty"):
            catalogue[wanted]
        shutil.make_archive(sys.argv[1].removesuffix(".tar"), "tar", temporary)
