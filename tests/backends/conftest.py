import subprocess
from pathlib import Path

import pytest

from litert_executor.backends.cpu import kernel
from tests.backends.driver import Driver


@pytest.fixture(scope="session")
def driver(request, tmp_path_factory):
    compiler, emulator = (request.config.getoption(name) for name in ("--cross-compiler", "--emulator"))
    folder, program = Path(kernel.__file__).with_name("csrc"), tmp_path_factory.mktemp("kernel") / "driver"
    sanitizers = f"-fsanitize={request.config.getoption('--sanitizers')}"
    build = [compiler, "-static"] if compiler else ["cc", sanitizers, "-fno-sanitize-recover=all"]
    flags = ["-std=c11", "-O2", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", "-pthread", "-I", folder]
    sources = [Path(__file__).with_name("kernel_driver.c"), *folder.rglob("*.c")]
    subprocess.run([*build, *flags, *sources, "-lm", "-o", program], check=True)
    with subprocess.Popen([*filter(None, [emulator]), program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        yield Driver(child)
    assert child.returncode == 0  # no leak or data race either
