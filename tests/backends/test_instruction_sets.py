"""Whole models give the scalar reference's bits in every instruction set. tests/arm does the same under qemu."""

import platform
from pathlib import Path

import pytest

import litert_executor as lx
from litert_executor.backends.cpu import kernel, library
from tests import surgery
from tests.tiny import random_tokens

# What Linux calls the features that each set needs, the best set first.
FLAGS = {
    "x86_64": {
        "avx512_vnni": {"avx512bw", "avx512_vnni"},
        "avx_vnni": {"avx_vnni"},
        "avx512": {"avx512bw"},
        "avx2": {"avx2"},
    },
    "aarch64": {"neon_i8mm": {"i8mm"}, "neon_dot": {"asimddp"}, "neon": {"asimd"}},
}


@pytest.fixture(autouse=True)
def _library(request, monkeypatch):
    if path := request.config.getoption("--kernel-library"):
        monkeypatch.setattr(library, "LIBRARY_PATH", Path(path))
        for module in (library, kernel):
            monkeypatch.setattr(module, "kernel_library", module.kernel_library.__wrapped__)


def test_every_instruction_set_of_the_processor_is_found_and_the_best_is_used(request):
    flags = set(Path("/proc/cpuinfo").read_text().split())
    expected = [name for name, needs in FLAGS[platform.machine()].items() if needs <= flags]
    if given := request.config.getoption("--instruction-sets"):
        expected = given.split(",")
    assert kernel.instruction_sets() == [*expected, "scalar"]
    assert kernel.instruction_set() == expected[0]


@pytest.mark.parametrize("name", ["int8", "phi3 int4", "qwen2 int8", "gemma4 int8"])
def test_logits_are_the_bits_of_the_scalar_reference(converted, monkeypatch, name):
    def outputs(instruction_set):
        monkeypatch.setattr(kernel, "instruction_set", lambda: instruction_set)
        with lx.load(converted[name].bundle) as llm:
            executor = llm.executor
            assert kernel.instruction_sets()[executor.backend.instructions] == instruction_set
            logits = [executor.prefill(random_tokens(41)).tobytes(), executor.prefill([9]).tobytes()]
            logits.append(executor.verify(lx.DraftTree([5, 6, 7], [-1, 0, 0])).logits.tobytes())
            return logits, executor.backend.numerics

    *others, reference = kernel.instruction_sets()
    expected = outputs(reference)
    for instruction_set in others:
        assert outputs(instruction_set) == expected, instruction_set


def caches_travel(bundle, monkeypatch):
    """Whether a KV cache that is saved here would be used on another kind of processor."""
    found = set()
    for processor in ("one", "another"):
        monkeypatch.setattr(kernel, "platform_name", lambda processor=processor: processor)
        with lx.load(bundle) as llm:
            found.add(llm.executor.backend.numerics)
    return len(found) == 1


@pytest.mark.parametrize("name", ["int8", "phi3 int4", "qwen2 int8", "gemma4 int8", "grouped"])
def test_only_a_float_bundle_leaves_anything_inexact_to_xnnpack(converted, monkeypatch, name):
    assert caches_travel(converted[name].bundle, monkeypatch) == (name != "grouped")


def test_operator_that_we_cannot_make_exact_ties_the_cache_to_the_processor(converted, monkeypatch, tmp_path):
    def with_exponential(graph):
        outputs = graph.ports("outputs")
        result = graph.tensor(graph.tensors[outputs["logits"]].shape)
        graph.set_ports("outputs", outputs | {"logits": graph.run(surgery.OPERATOR.EXP, [outputs["logits"]], result)})

    change = surgery.in_signatures("decode", with_exponential, surgery.MAIN)
    assert not caches_travel(surgery.changed(converted["int8"].bundle, tmp_path, change), monkeypatch)
