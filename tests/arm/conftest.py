import subprocess
import sys

import pytest

from tests import command


@pytest.fixture(scope="session")
def arm_python():
    """That of `make arm-python`, brought up to date."""
    folder = command.ROOT / "build" / "arm"
    subprocess.run([sys.executable, "-m", "tools.arm_python", folder], cwd=command.ROOT, check=True)
    return folder / "python"
