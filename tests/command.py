"""Runs the command as a user does."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-P", "-m", "litert_executor"]


def run(*arguments, status=0, stdin=b"", **settings):
    done = subprocess.run([*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, **settings)
    out, err = done.stdout.decode(), done.stderr.decode()
    assert done.returncode == status, err
    assert "Traceback" not in err
    return out, err


def refusal(*arguments, **settings):
    out, err = run(*arguments, status=2, **settings)
    assert out == ""
    return err


def python(script, *arguments):
    """All that a script prints, in a process of its own."""
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return (done.stdout + done.stderr).decode(errors="replace")
