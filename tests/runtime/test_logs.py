import os
import subprocess
import sys

from litert_executor.runtime.logs import quietly
from tests import command


def test_app_that_never_closes_its_model_prints_only_its_own_lines(grouped):
    app = (
        "import atexit, sys; atexit.register(print, 'bye', file=sys.stderr); import litert_executor as lx;"
        "llm = lx.load(sys.argv[1]); llm.generate('hi', max_tokens=40)"
    )
    done = subprocess.run([sys.executable, "-c", app, grouped.bundle], capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("", "bye\n")


def test_verbose_shows_litert_lines(grouped):
    _, err = command.run("generate", grouped.bundle, "hi", "--max-tokens", 2, "--verbose")
    assert "XNNPACK" in err


def test_lines_from_the_rest_of_the_app_are_passed_on(capfd):
    with quietly():
        os.write(2, b"INFO: [environment.cc:36] Creating\nINFO:app:started\nINFO: app is ready\n")
    assert capfd.readouterr().err == "INFO:app:started\nINFO: app is ready\n"
