"""The manual: each page's first example runs, and the links between pages lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
import tomllib

import pytest

import litert_executor as lx
from tests import command, demo_model

PAGES = [command.ROOT / "README.md", *sorted((command.ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
INTERPRETERS = {"python": [sys.executable, "-c"], "sh": ["bash", "-e", "-o", "pipefail", "-c"]}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def first_example(page):
    block = CODE_BLOCK.search(page.read_text())
    assert block, f"{page.name} has no example."
    language, code = block.groups()
    assert language in INTERPRETERS, f"The first code block of {page.name} must be marked `python` or `sh`."
    return language, code


def anchors(page):
    """Of its headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)$", CODE_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each([*PAGES, command.ROOT / "CONTRIBUTING.md", command.ROOT / "CHANGELOG.md"])
def test_links_lead_to_pages_and_headings(page):
    broken = []
    for name, anchor in re.findall(r"\]\(([\w./-]+\.md)?(?:#([^)]+))?\)", CODE_BLOCK.sub("", page.read_text())):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name}#{anchor}")
    assert not broken


@each(PAGES)
def test_page_starts_with_an_example(page):
    language, code = first_example(page)
    if language == "python":
        compile(code, page.name, "exec")
    else:
        subprocess.run(["bash", "-n", "-c", code], check=True)


@pytest.fixture(scope="module")
def default_bundle(tmp_path_factory):
    with demo_model.shared_cache(tmp_path_factory):
        with lx.load(demo_model.NAME) as llm:
            path = llm.executor.bundle.path
        yield path


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """A folder for the PATH, whose `python` and `litert-executor` are those of this run."""
    folder = tmp_path_factory.mktemp("bin")
    for name, words in (("python", [sys.executable]), ("litert-executor", command.COMMAND)):
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        (folder / name).chmod(0o755)
    return folder


def without_installing(line):
    """A shell line that would install or build, checked and turned into one that does not.

    tests/test_install.py installs the package, CI runs Bazel's targets, and `default_bundle` is the default conversion.
    """
    match line.split():
        case ["pip", "install", requirement]:
            project = tomllib.loads((command.ROOT / "pyproject.toml").read_text())["project"]
            name, extras = re.fullmatch(r'"\./([\w-]+)\[(.*)\]"', requirement).groups()
            assert name == project["name"]
            assert set(extras.split(",")) <= set(project["optional-dependencies"])
            return ""
        case ["litert-executor", "convert", demo_model.NAME, "-o", output] if output.endswith(".litertlm"):
            return shlex.join(["ln", "model.litertlm", output])
        case ["make", *targets]:
            return shlex.join(["make", "--dry-run", "--directory", str(command.ROOT), *targets])
        case ["bazel", "run", "//:litert-executor", "--", *arguments]:
            assert 'name = "litert-executor"' in (command.ROOT / "BUILD").read_text()
            return shlex.join(["python", "-P", str(command.ROOT / "bazel" / "main.py"), *arguments])
        case ["bazel", _, *words]:
            for package, target in re.findall(r"//([\w/]*):([\w-]+)", " ".join(words)):
                assert f'name = "{target}"' in (command.ROOT / package / "BUILD").read_text()
            return ""
    return line


@pytest.mark.slow
@each(PAGES)
def test_first_example_runs(page, default_bundle, programs, tmp_path):
    language, code = first_example(page)
    if language == "sh":
        code = "\n".join(map(without_installing, code.splitlines()))
    (tmp_path / "model.litertlm").hardlink_to(default_bundle)
    variables = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(command.ROOT)}
    done = subprocess.run(
        [*INTERPRETERS[language], code],
        cwd=tmp_path,
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Traceback" not in done.stderr
