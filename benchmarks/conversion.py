"""The benchmarks of converted models: their distance from float, and what converting costs."""

import argparse
import contextlib
import functools
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import psutil
import scipy.special
from ai_edge_litert.environment import Environment
from numpy.typing import NDArray

import litert_executor as lx
from benchmarks import exports, prompts
from benchmarks.harness import Benchmark, Record, Row, Run
from benchmarks.peers import LlamaCpp
from benchmarks.worker import LITERT_LM, LLAMA
from litert_executor.executor.npu_executor import PlainExecutor

Logits = NDArray[np.float32]  # [answer tokens, vocabulary]

_GGUF_TYPES = ("Q8_0", "Q4_K_M", "Q4_0")
_POLL_SECONDS = 0.02
_POLLS_PER_LISTING = 50  # listing the child processes costs far more than reading their memory


class Answer(NamedTuple):
    """The float model's greedy answer."""

    prompt: list[int]
    tokens: list[int]
    logits: Logits


class Quantization(Benchmark):
    """Each quantization's distance from the float model, beside llama.cpp's types."""

    flags: ClassVar = {
        "peers": [LLAMA],
        "bundles": [],
        "plain": ["logits", "widths"],
        "prompts": None,
        "count": 24,
        "characters": 400,
        "max_tokens": 64,
    }

    def measure(self, run: Run) -> dict[str, Any]:
        arguments = run.arguments
        answers = functools.cache(lambda: float_answers(arguments))
        samples = {}

        def compare(title: str, file: Path, logits_of: Callable[[Path, Sequence[Answer]], list[Logits]]) -> None:
            figures = run.step(title, lambda: distance(answers(), logits_of(file, answers())))
            samples[title] = figures | {"bytes": file.stat().st_size}

        for kind in ("int8", "int4"):
            bundle = exports.our_bundle(arguments, kind)
            compare(f"Our {kind}", bundle, our_logits)
            title = f"Our {kind}, in plain graphs"
            if arguments.plain:
                compare(title, bundle, functools.partial(our_logits, kind=PlainExecutor))
            if "widths" in arguments.plain:
                changed = run.step(f"{title}, by width", lambda: _changed_by_width(bundle, answers()))  # noqa: B023
                samples[title]["changed"] = changed
        for bundle in arguments.bundles:
            compare(bundle.stem, bundle, our_logits)
        if LLAMA in arguments.peers:
            for kind in _GGUF_TYPES:
                peer_logits = functools.partial(llama_logits, threads=arguments.threads)
                compare(f"{LLAMA}'s {kind}", exports.gguf_file(arguments, kind), peer_logits)
        return samples

    def rows(self, record: Record) -> list[Row]:
        return [
            {
                "Weights": title,
                "Mean KL from float": f"{figures['divergence']:.2g}",
                "Same top token": f"{figures['agreement']:.1%}",
                "MB": f"{figures['bytes'] / 1e6:,.0f}",
                "Positions": f"{figures['positions']:,}",
                "Top token changes with the width": f"{figures['changed']:.1%}" if "changed" in figures else "",
            }
            for title, figures in record.samples.items()
        ]


def float_answers(arguments: argparse.Namespace) -> list[Answer]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    questions = prompts.question_tokens(arguments)
    # One batch reads the weights once for all answers. The prompts are padded on the left.
    length = max(map(len, questions))
    ids = torch.tensor([[0] * (length - len(prompt)) + prompt for prompt in questions])
    mask = torch.tensor([[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in questions])
    options = {"max_new_tokens": arguments.max_tokens, "do_sample": False, "use_cache": True}
    output = model.generate(ids, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options)
    stop_tokens = np.atleast_1d(model.generation_config.eos_token_id).tolist()
    answers = []
    for row, prompt in enumerate(questions):
        tokens = output.sequences[row, length:].tolist()
        count = next((index + 1 for index, token in enumerate(tokens) if token in stop_tokens), len(tokens))
        logits = torch.stack([step[row] for step in output.logits[:count]])
        answers.append(Answer(prompt, tokens[:count], logits.numpy()))
    return answers


def our_logits(
    path: Path, answers: Sequence[Answer], kind: type[lx.NpuExecutor] = lx.NpuExecutor, width_index: int = -1
) -> list[Logits]:
    """A bundle that is compiled for a chip runs on Qualcomm's emulator."""
    bundle = lx.Bundle.open(path)
    accelerator = "npu-emulator" if bundle.manifest().soc else "cpu"
    logits = []
    with Environment.create() as environment, kind(environment, bundle, accelerator) as executor:
        width = executor.widths[width_index]
        for answer in answers:
            executor.truncate(0)
            logits.append(executor.prefill(answer.prompt)[None].copy())
            inputs = answer.tokens[:-1]
            for begin in range(0, len(inputs), width):
                chain = inputs[begin : begin + width]
                logits.append(executor.verify(lx.DraftTree.chain(chain), width).logits.copy())
                executor.commit(range(len(chain)))
    return logits


def _changed_by_width(path: Path, answers: Sequence[Answer]) -> float:
    """The share of positions at which the two narrowest passes of the plain graphs pick different tokens."""
    narrow, wide = (np.concatenate(our_logits(path, answers, PlainExecutor, index)) for index in (0, 1))
    return float((narrow.argmax(axis=1) != wide.argmax(axis=1)).mean())


def llama_logits(path: Path, answers: Sequence[Answer], threads: int) -> list[Logits]:
    context = max(len(answer.prompt) + len(answer.tokens) for answer in answers)
    llama = LlamaCpp(str(path), threads, context, flash_attention=False)
    llama.load()
    return [llama.answer_logits(answer.prompt, answer.tokens) for answer in answers]


def distance(answers: Sequence[Answer], logits: Sequence[Logits]) -> dict[str, float]:
    expected = scipy.special.log_softmax(np.concatenate([answer.logits for answer in answers]), axis=1)
    found = scipy.special.log_softmax(np.concatenate(logits), axis=1)
    return {
        "divergence": float((np.exp(expected) * (expected - found)).sum(axis=1).mean()),
        "agreement": float((expected.argmax(axis=1) == found.argmax(axis=1)).mean()),
        "positions": len(expected),
    }


class Conversion(Benchmark):
    """The time and the memory that a conversion takes, beside LiteRT-LM's exporter."""

    flags: ClassVar = {"peers": [LITERT_LM]}

    def measure(self, run: Run) -> dict[str, Any]:
        checkpoint = str(exports.checkpoint_folder(run.arguments.model))  # the download is not timed
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            commands = {
                f"Ours, {kind}": exports.our_command(checkpoint, folder / f"{kind}.litertlm", kind)
                for kind in ("int8", "int4")
            }
            if LITERT_LM in run.arguments.peers:
                commands[f"{LITERT_LM}'s exporter, int8"] = exports.litert_lm_command(checkpoint, folder / "peer", {})
            return {title: run.step(title, functools.partial(cost_of, command)) for title, command in commands.items()}

    def rows(self, record: Record) -> list[Row]:
        return [
            {"Converter": title, "Seconds": f"{cost['seconds']:.0f}", "Peak GB": f"{cost['peak_bytes'] / 1e9:.1f}"}
            for title, cost in record.samples.items()
        ]


def cost_of(command: exports.Command) -> dict[str, float]:
    """Polls the memory of a command's processes, since the system keeps no peak that leaves mapped files out."""
    start = time.perf_counter()
    child = psutil.Popen(command)
    peak_bytes = resident_bytes = 0
    polls = 0
    processes: list[psutil.Process] = []
    while child.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if polls % _POLLS_PER_LISTING == 0:
                processes = [child, *child.children(recursive=True)]
            sizes = [process.memory_info() for process in processes]
            peak_bytes = max(peak_bytes, sum(size.rss - size.shared for size in sizes))
            resident_bytes = max(resident_bytes, sum(size.rss for size in sizes))
        polls += 1
        time.sleep(_POLL_SECONDS)
    if child.returncode:
        sys.exit("The measured command failed. Its error is above.")
    return {"seconds": time.perf_counter() - start, "peak_bytes": peak_bytes, "resident_bytes": resident_bytes}
