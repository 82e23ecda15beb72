import json
import subprocess
import sys

import pytest

from tests import command


def test_app_that_never_closes_its_model_prints_only_its_own_lines(grouped):
    app = (
        "import atexit, sys; atexit.register(print, 'bye', file=sys.stderr); import litert_executor as lx;"
        "llm = lx.load(sys.argv[1]); llm.generate('hi', max_tokens=40)"
    )
    done = subprocess.run([sys.executable, "-c", app, grouped.bundle], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("", "bye\n")


def test_app_sees_no_line_of_the_dispatch_library_however_often_it_loads(converted):
    app = "import sys, litert_executor as lx\nfor _ in range(2): lx.load(sys.argv[1], 'npu').close()"
    assert command.python(app, converted["a16w8 compiled"].bundle) == ""


def test_verbose_shows_litert_lines(grouped):
    _, err = command.run("generate", grouped.bundle, "hi", "--max-tokens", 2, "--verbose")
    assert "XNNPACK" in err


@pytest.mark.parametrize("chip", ["compiled", "SM8650"])
def test_command_shows_no_line_of_a_vendor(converted, chip):
    bundle, accelerator = {"compiled": ("a16w8", "npu"), "SM8650": ("grouped a16w8", "npu-emulator")}[chip]
    flags = ["--accelerator", accelerator, "--max-tokens", 1, "--json", "--raw"]
    out, err = command.run("generate", converted[f"{bundle} {chip}"].bundle, "a", *flags)
    assert (len(json.loads(out)["prompt_tokens"]), err) == (1, "")
