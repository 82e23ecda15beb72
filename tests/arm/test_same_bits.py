"""The whole package on emulated Arm processors, against this machine and the scalar reference."""

import functools
import os
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest

import litert_executor as lx
from litert_executor.backends.cpu import kernel
from tests import command, demo_model
from tests.arm import record

pytestmark = pytest.mark.extended  # but `.ci/arm` runs those that are not slow

INSTRUCTION_SETS = {"cortex-a53": "neon", "cortex-a76": "neon_dot", "max": "neon_i8mm"}  # by qemu's processor
TINY_MODELS = [
    "int8",  # a Llama with grouped queries
    "qwen2 int8",  # biases, and a sliding window
    "gemma4 int8",  # QK norm, GELU, soft-capping, per-layer embeddings, shared caches, and an assistant
    "qwen3 int8",  # QK norm with a head size of its own
    "phi3 int4",  # a partial longrope
    "qwen3_5 int4",  # DeltaNet, and gated attention
]
TINY_PROMPT_LENGTH = 140  # three blocks of the KV cache, and past the longrope's switch
REAL_PROMPT_LENGTH = 9

each_cpu = pytest.mark.parametrize("cpu", INSTRUCTION_SETS)
each_tiny_model = pytest.mark.parametrize("model", TINY_MODELS)


class Comparison:
    """What some bundles give on each processor. Each is started once, for all of them, since that takes seconds."""

    def __init__(self, bundles, prompt_length, arm_python, folder):
        self._arm_python = arm_python
        self._folder = folder
        self.cases = {name: record.Case(path, folder / f"{name}.chat", prompt_length) for name, path in bundles.items()}
        for case in self.cases.values():
            case.save_conversation()
        self.here = {name: case.record() for name, case in self.cases.items()}
        self.on = functools.cache(self._emulate)

    def _emulate(self, cpu):
        """The instruction set that the package picked, and each bundle's record."""
        cases, output = self._folder / "cases.pickle", self._folder / f"{cpu}.pickle"
        cases.write_bytes(pickle.dumps(list(map(tuple, self.cases.values()))))
        variables = {"QEMU_CPU": cpu, "LITERT_EXECUTOR_CACHE": str(self._folder / "cache")}
        subprocess.run([self._arm_python, record.__file__, cases, output], env=os.environ | variables, check=True)
        instruction_set, records = pickle.loads(output.read_bytes())
        return instruction_set, dict(zip(self.cases, records, strict=True))

    def assert_reference_has_the_same_logits(self, model):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kernel, "instruction_set", lambda: kernel.REFERENCE)
            with self.cases[model].load() as llm:
                assert kernel.instruction_sets()[llm.executor.runner.backend.instructions] == kernel.REFERENCE
                np.testing.assert_equal(self.cases[model].logits(llm), self.here[model]["logits"])

    def assert_same_logits(self, cpu, model):
        _, records = self.on(cpu)
        np.testing.assert_equal(records[model]["logits"], self.here[model]["logits"])

    def assert_conversation_goes_on(self, cpu, model):
        _, records = self.on(cpu)
        turn = records[model]["turn"]
        assert not turn["warnings"]  # there is one whenever a saved cache is prefilled again
        assert turn["reused_tokens"] > 0  # the model was just loaded, so these came from the file
        assert turn == self.here[model]["turn"]


@pytest.fixture(scope="module")
def tiny(converted, arm_python, tmp_path_factory):
    bundles = {name: converted[name].bundle for name in TINY_MODELS}
    return Comparison(bundles, TINY_PROMPT_LENGTH, arm_python, tmp_path_factory.mktemp("tiny-on-arm"))


@pytest.fixture(scope="module")
def real(arm_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real-on-arm")
    kinds = ("int8", "int4")
    bundles = {kind: lx.convert(demo_model.NAME, folder / f"{kind}.litertlm", quantize=kind) for kind in kinds}
    return Comparison(bundles, REAL_PROMPT_LENGTH, arm_python, folder)


def test_arm_python_and_its_children_are_the_processor_that_qemu_cpu_names(arm_python):
    child = "import platform; print(platform.machine(), open('/proc/cpuinfo').read())"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    variables = os.environ | {"QEMU_CPU": "cortex-a53"}
    words = subprocess.check_output([arm_python, "-c", parent], env=variables, text=True).split()
    assert words[0] == "aarch64"
    assert "0xd03" in words  # Arm's part number for it
    assert "asimddp" not in words


def test_arm_python_finds_its_own_kernels_from_within_the_checkout(arm_python):
    code = "import importlib.util; print(importlib.util.find_spec('litert_executor').origin)"
    origin = Path(subprocess.check_output([arm_python, "-c", code], cwd=command.ROOT, text=True).strip())
    assert origin.is_relative_to(arm_python.parent)
    assert origin.resolve() == command.ROOT / "litert_executor" / "__init__.py"


@each_cpu
def test_processor_picks_its_best_instruction_set(tiny, cpu):
    instruction_set, _ = tiny.on(cpu)
    assert instruction_set == INSTRUCTION_SETS[cpu]


@each_tiny_model
def test_logits_here_are_the_bits_of_the_scalar_reference(tiny, model):
    tiny.assert_reference_has_the_same_logits(model)


@each_cpu
@each_tiny_model
def test_logits_on_arm_are_the_same_bits_as_here(tiny, cpu, model):
    tiny.assert_same_logits(cpu, model)


@each_cpu
@each_tiny_model
def test_conversation_saved_here_goes_on_with_its_cache_on_arm(tiny, cpu, model):
    tiny.assert_conversation_goes_on(cpu, model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_real_model_has_the_same_bits_everywhere_and_its_conversation_goes_on(real, kind):
    real.assert_reference_has_the_same_logits(kind)
    for cpu in INSTRUCTION_SETS:
        real.assert_same_logits(cpu, kind)
        real.assert_conversation_goes_on(cpu, kind)
