import json
import subprocess
import sys

import pytest

from litert_executor.backends.litert.c_api import IS_LITERT_2_3
from tests import command

# LiteRT has no switch for this line. It shows once in a process.
XNNPACK_LINE = "INFO: Created TensorFlow Lite XNNPACK delegate for CPU.\n"


def test_app_that_never_closes_its_model_prints_only_its_own_lines_and_xnnpacks(grouped):
    app = (
        "import atexit, sys; atexit.register(print, 'bye', file=sys.stderr); import litert_executor as lx;"
        "llm = lx.load(sys.argv[1]); llm.generate('hi', max_tokens=40)"
    )
    done = subprocess.run([sys.executable, "-c", app, grouped.bundle], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("", XNNPACK_LINE + "bye\n")


def test_app_sees_only_the_lines_without_a_switch_however_often_it_loads(converted):
    app = "import sys, litert_executor as lx\nfor _ in range(2): lx.load(sys.argv[1], 'npu').close()"
    lines = command.python(app, converted["a16w8 compiled"].bundle).splitlines(keepends=True)
    lines.remove(XNNPACK_LINE)
    assert len(lines) <= (0 if IS_LITERT_2_3 else 1)  # in 2.4, Intel's dispatch library announces itself too


def test_command_on_the_cpu_shows_no_line_of_litert(grouped):
    out, err = command.run("generate", grouped.bundle, "a", "--max-tokens", 1, "--json", "--raw")
    assert (len(json.loads(out)["prompt_tokens"]), err) == (1, "")


def test_verbose_shows_litert_lines(grouped):
    _, err = command.run("generate", grouped.bundle, "hi", "--max-tokens", 2, "--verbose")
    assert "XNNPACK" in err


@pytest.mark.parametrize("chip", ["compiled", "SM8650"])
def test_command_shows_no_line_of_a_vendor(converted, chip):
    bundle, accelerator = {"compiled": ("a16w8", "npu"), "SM8650": ("grouped a16w8", "npu-emulator")}[chip]
    flags = ["--accelerator", accelerator, "--max-tokens", 1, "--json", "--raw"]
    out, err = command.run("generate", converted[f"{bundle} {chip}"].bundle, "a", *flags)
    assert (len(json.loads(out)["prompt_tokens"]), err) == (1, "")
