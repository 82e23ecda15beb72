"""Check and measure a bundle on this device, and write one file to send us."""

import argparse
import dataclasses
import importlib.metadata
import json
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from litert_executor import __version__, checks
from litert_executor.api.loading import language_of
from litert_executor.backends import placement
from litert_executor.backends.description import describe
from litert_executor.backends.litert.device import EMULATOR, Device, create_environment, dispatch_folder
from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.options import MAX_CONTEXT
from litert_executor.cli import flags
from litert_executor.errors import Error
from litert_executor.store import storage
from litert_executor.store.prompt_files import BUILT_IN, BenchPrompt, first_of_each, read_prompts
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import encode_prompt

_FORMAT_KEY = "litert_executor_report"
_PACKAGES = ("ai-edge-litert", "numpy", "openvino", "onnxruntime-qnn")
# Of what `inspect` says. The rest may hold a path, or the name of a private model.
_BUNDLE_FACTS = ("bytes", "format_version", "quantize", "soc", "cache_sizes", "prefill_lengths", "widths", "mtp")
_LOG_LINES = 60
# The folders of a path, from its first separator to its last. Their names may have spaces.
_FOLDERS = re.compile(r"(?:\b[A-Za-z]:)?[/\\](?:[^/\\:\"']*[/\\])+")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help="a .litertlm file")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the report, as JSON")
    parser.add_argument("--golden", metavar="FILE", help="from `check --record` (default: the bundle's own run)")
    parser.add_argument(
        "--max-tokens", type=int, default=64, metavar="N", help="the most tokens in an answer (default: %(default)s)"
    )
    flags.add_device(parser, default="npu for a compiled bundle, and otherwise cpu")


def run(arguments: argparse.Namespace) -> int:
    bundle = Bundle.open(arguments.bundle)
    output = _checked_output(arguments.output)
    accelerator = arguments.accelerator or ("npu" if bundle.manifest().soc else "cpu")
    description = describe(bundle)
    commands = _Commands.of(arguments, bundle, accelerator, description["context"])
    report: dict[str, Any] = {
        _FORMAT_KEY: 1,
        "versions": _versions(),
        "machine": _machine(),
        "bundle": {name: description[name] for name in _BUNDLE_FACTS},
        "accelerator": accelerator,
    }
    for name, step in (("check", commands.check), ("bench", commands.bench)):
        print(f"Running {name} on the {accelerator.upper()}.", file=sys.stderr)
        report[name] = step()
        # It is written after each step, so that it survives a device that hangs in the next.
        with storage.explaining_failure(output), storage.replacing(output) as partial:
            partial.write_text(json.dumps(report, indent=2) + "\n")
        print(f"{name}: {report[name]['outcome']}")
    print(f"Wrote {output}. It is plain text, so read it before you send it.", file=sys.stderr)
    return 0 if {report["check"]["outcome"], report["bench"]["outcome"]} <= {"passed", "skipped"} else 1


def _checked_output(name: str) -> Path:
    """Refuses a file that cannot be written, and any existing file but an earlier report."""
    output = checks.path("-o", name)
    storage.check_writable(output)
    if output.is_file():
        with output.open("rb") as file:
            start = file.read(64)
        if start and _FORMAT_KEY.encode() not in start:
            raise Error(f"-o would replace {output}, which is not a report. Choose another name.")
    return output


def _versions() -> dict[str, str]:
    installed = {
        name: distribution.version for name in _PACKAGES for distribution in importlib.metadata.distributions(name=name)
    }
    return {"litert-executor": __version__, "python": platform.python_version()} | installed


def _machine() -> dict[str, str | None]:
    return {
        "system": f"{platform.system()} {platform.release()}",
        "architecture": platform.machine(),
        "chip": placement.chip_of_machine(),
    }


def _fitting_prompts(bundle: Bundle, context: int) -> list[BenchPrompt]:
    """The first built-in prompt of each category, of those that leave half of the context for an answer."""
    language = language_of(bundle)

    def fits(text: str) -> bool:
        tokens = encode_prompt(text, language.tokenizer, language.template, PromptOptions(), context=MAX_CONTEXT)
        return len(tokens) <= context // 2

    return first_of_each([prompt for prompt in read_prompts(str(BUILT_IN)) if fits(prompt.text)], 1)


@dataclasses.dataclass(frozen=True)
class _Commands:
    """Runs `check` and `bench`, each in a process of its own, so that a driver's crash is a result too."""

    bundle: Path
    golden: Path | None
    accelerator: str
    device_flags: Sequence[str]
    prompts: Sequence[BenchPrompt]
    max_tokens: int
    placeholders: dict[str, str]  # for the user's paths and names, which the report leaves out

    @classmethod
    def of(cls, arguments: argparse.Namespace, bundle: Bundle, accelerator: str, context: int) -> "_Commands":
        """Refuses bad flags at once, as the commands themselves would."""
        from litert_executor.check.golden import Golden  # slow to import

        max_tokens = checks.whole_number("--max-tokens", arguments.max_tokens, 1)
        folder = dispatch_folder(arguments.dispatch_library, accelerator)
        device = Device.create(create_environment(folder), accelerator, arguments.threads)
        if accelerator != EMULATOR:  # which may run another build of the bundle
            placement.check_machine(device, bundle)
        golden = None if arguments.golden is None else checks.path("--golden", arguments.golden).resolve()
        if golden:
            Golden.read(golden, bundle.manifest())

        given = {"accelerator": accelerator, "threads": arguments.threads, "dispatch-library": folder}
        device_flags = [f"--{flag}={value}" for flag, value in given.items() if value is not None]
        path = bundle.path.resolve()
        private = {"BUNDLE": path, "GOLDEN": golden, "DISPATCH": folder, "HOME": Path.home(), "HERE": Path.cwd()}
        placeholders = {str(value): name for name, value in private.items() if value and value != value.parent}
        return cls(path, golden, accelerator, device_flags, _fitting_prompts(bundle, context), max_tokens, placeholders)

    def check(self) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as folder:
            junit = Path(folder, "junit.xml")
            mode = f"--golden={self.golden}" if self.golden else f"--record={Path(folder, 'golden')}"
            done = self._run("check", mode, f"--junit={junit}")
            if not junit.exists():
                return self._failure(done)
            cases = [self._case(element) for element in ElementTree.parse(junit).iter("testcase")]
        compared_with = "a golden" if self.golden else "its own run"
        return {"outcome": "failed" if done.returncode else "passed", "compared_with": compared_with, "cases": cases}

    def bench(self) -> dict[str, Any]:
        if self.accelerator == EMULATOR:
            return {"outcome": "skipped", "reason": "The emulator's times say nothing of a chip's."}
        if not self.prompts:
            return {"outcome": "skipped", "reason": "No built-in prompt leaves half of the context for its answer."}
        with tempfile.TemporaryDirectory() as folder:
            prompts = Path(folder, "prompts.jsonl")
            lines = [json.dumps({"category": one.category, "prompt": one.text}) for one in self.prompts]
            prompts.write_text("\n".join(lines))
            done = self._run("bench", "--json", f"--prompts={prompts}", f"--max-tokens={self.max_tokens}")
            if done.returncode:
                return self._failure(done)
        figures = json.loads(done.stdout)
        return {"outcome": "passed"} | {name: value for name, value in figures.items() if name != "model"}

    def _run(self, command: str, *own_flags: str) -> subprocess.CompletedProcess[str]:
        words = [sys.executable, "-P", "-m", "litert_executor", command, str(self.bundle), *self.device_flags]
        return _captured([*words, *own_flags])

    def _failure(self, done: subprocess.CompletedProcess[str]) -> dict[str, Any]:
        """Runs a failed command again for its logs, which would have slowed a run that works."""
        log = _captured([*done.args, "--verbose"]).stderr.splitlines()[-_LOG_LINES:]
        return {
            "outcome": "refused" if done.returncode == 2 else "crashed",
            "exit_status": done.returncode,  # a negative one is the number of a signal
            "log": [without_paths(line, self.placeholders) for line in log],
        }

    def _case(self, element: ElementTree.Element) -> dict[str, str]:
        """One of JUnit's test cases."""
        details = {child.tag: child.get("message") or child.text or "" for child in element}
        names = {"check": element.attrib["classname"], "subject": element.attrib["name"]}
        return names | {
            tag.replace("system-out", "note"): without_paths(text, self.placeholders) for tag, text in details.items()
        }


def without_paths(text: str, placeholders: Mapping[str, str]) -> str:
    """Replaces the paths that are keys of `placeholders`, and leaves only the last part of any other."""
    for path in sorted(placeholders, key=len, reverse=True):
        text = text.replace(path, placeholders[path])
    return _FOLDERS.sub("/.../", text)


def _captured(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
