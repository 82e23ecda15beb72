"""The package as users get it: installed into a new environment, and run outside the checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent


def run(*command, cwd, status=0):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture
def source(tmp_path):
    """The working tree's files, without what git ignores."""
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout.splitlines():
        if (ROOT / name).exists():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "source" / name)
    return tmp_path / "source"


@pytest.fixture
def scripts(tmp_path):
    run(sys.executable, "-m", "venv", "venv", cwd=tmp_path)
    yield tmp_path / "venv" / "bin"
    shutil.rmtree(tmp_path / "venv")


def assert_generates(scripts, bundle, model, cwd):
    done = run(scripts / "litert-executor", "generate", bundle, "hi", "--max-tokens", 12, "--json", cwd=cwd)
    assert json.loads(done.stdout)["tokens"] == model.answer(model.chat_tokens("hi"), 12)
    assert "weight cache" not in done.stderr
    assert "cannot be used" not in done.stderr  # as the kernels would be, if they were missing


def test_wheel_from_the_sdist_runs_a_bundle_without_torch(grouped, source, scripts, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source, cwd=tmp_path)
    (wheel,) = (tmp_path / "dist").glob("*-py3-none-linux_*.whl")
    run(scripts / "pip", "install", wheel, cwd=tmp_path)
    assert list(scripts.parent.rglob("drafters/heads/*.safetensors"))
    run(scripts / "python", "-c", "import torch", cwd=tmp_path, status=1)
    assert "Version: 2.4." in run(scripts / "pip", "show", "ai-edge-litert", cwd=tmp_path).stdout
    assert_generates(scripts, grouped.bundle, grouped, tmp_path)
    program = scripts / "litert-executor"
    assert "[convert] extra" in run(program, "generate", grouped.checkpoint, "hi", cwd=tmp_path, status=2).stderr
    assert (
        "[plugin] extra"
        in run(scripts / "python", "-c", "import litert_executor.plugin", cwd=tmp_path, status=1).stderr
    )
    assert "[plot] extra" in run(program, "bench", grouped.bundle, "--plot", "a.png", cwd=tmp_path, status=2).stderr
    assert run(program, "generate", grouped.bundle, "hi", "--regex", "yes", cwd=tmp_path).stdout == "yes\n"
    # This reads the built-in prompts, some of which are too long for the tiny context.
    assert "prompt on line" in run(program, "bench", grouped.bundle, cwd=tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("CC=no-such-compiler", "no-such-compiler cannot be started"),
        ("CC=false", "false could not build the CPU's kernels"),
        ("LITERT_EXECUTOR_PLATFORM=win32", "must be one of manylinux_2_27_x86_64,"),
    ],
)
def test_build_that_cannot_make_the_kernels_fails_and_says_why(variable, message, tmp_path):
    build = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path]
    assert message in run("env", variable, *build, cwd=ROOT, status=1).stderr


@pytest.mark.extended
def test_source_install_fetches_a_compiler_where_there_is_none(source, scripts, tmp_path):
    run("env", "-u", "CC", f"PATH={scripts}", "pip", "install", "--no-compile", source, cwd=tmp_path)
    run(scripts / "python", source / "tools" / "check_install.py", cwd=tmp_path)


@pytest.mark.extended
def test_git_url_with_the_convert_extra_trains_converts_and_generates(converted, source, scripts, tmp_path):
    model = converted["llama3"]
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Snapshot", cwd=source)
    url = f"git+file://localhost{source}"  # pip before 24 takes a URL without a host for a path
    run(scripts / "pip", "install", "--no-compile", f"litert-executor[convert] @ {url}", cwd=tmp_path)
    run(scripts / "litert-executor", "train-drafter", model.checkpoint, "-o", "head", "--minutes", 0.1, cwd=tmp_path)
    flags = ["-o", "m.litertlm", "--quantize", "none", "--context", 100, "--mtp", "head"]
    done = run(scripts / "litert-executor", "convert", model.checkpoint, *flags, cwd=tmp_path)
    assert "wrong text in LiteRT-LM" in done.stderr  # the context is not a multiple of 64
    assert_generates(scripts, "m.litertlm", model, tmp_path)
