import shlex
import subprocess
from pathlib import Path

import pytest

from litert_executor.backends import cpu
from tests.backends.driver import Driver

CSRC = Path(cpu.__file__).with_name("csrc")


@pytest.fixture(scope="session")
def build_program(request, tmp_path_factory):
    """Builds C files into a program, and returns the command that runs it.

    --cross-compiler and --emulator are commands, and may have arguments.
    """
    compiler = shlex.split(request.config.getoption("--cross-compiler") or "")
    emulator = shlex.split(request.config.getoption("--emulator") or "")
    sanitizers = f"-fsanitize={request.config.getoption('--sanitizers')}"
    command = [*compiler, "-static"] if compiler else ["cc", sanitizers, "-fno-sanitize-recover=all"]
    flags = ["-std=c11", "-O2", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", "-pthread", "-I", CSRC]

    def build(*sources):
        program = tmp_path_factory.mktemp("kernel") / "driver.exe"  # only Windows minds the suffix
        subprocess.run([*command, *flags, *sources, "-lm", "-o", program], check=True)
        return [*emulator, program]

    return build


@pytest.fixture(scope="session")
def driver(build_program):
    command = build_program(Path(__file__).with_name("kernel_driver.c"), *sorted(CSRC.rglob("*.c")))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        yield Driver(child)
    assert child.returncode == 0  # no leak or data race either
