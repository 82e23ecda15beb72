"""Fuzzes each parser with atheris. It keeps its inputs under build/fuzz, so a later run goes on from them."""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["litert_executor", "tests"]):
    from litert_executor.text.calls.format import Call
    from litert_executor.text.thoughts import FORMATS
    from tests.fuzz import targets
    from tests.structured.examples import any_value, random_schema

_TARGETS = ("calls", "thoughts", "schemas", "container")
_WORDS = (
    *("type", "enum", "const", "$ref", "$id", "$anchor", "$defs", "allOf", "anyOf", "oneOf", "items", "prefixItems"),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames", "uniqueItems", "format"),
    *("minItems", "maxProperties", "minProperties", "multipleOf", "exclusiveMinimum", "name", "arguments"),
)


def _seeds(name):
    chances = [random.Random(seed) for seed in range(60)]
    if name == "schemas":
        return [json.dumps(random_schema(chance)).encode() for chance in chances]
    if name == "calls":
        forms = enumerate(targets.CALL_FORMS * 8)
        texts = [(index, form.written([Call("f", {"a": any_value(chances[index])})])) for index, form in forms]
        return [bytes([index, 2]) + text.encode() for index, text in texts]
    if name == "thoughts":
        return [bytes([index, 1]) + f"{one.opening}a{one.ending}b".encode() for index, one in enumerate(FORMATS)]
    return [targets.BUNDLE[:2048]]


def _fuzz(name, seconds):
    folder = Path("build/fuzz", name)
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(_seeds(name)):
        (corpus / f"seed-{index}").write_bytes(seed)
    markers = [marker for form in targets.CALL_FORMS for marker in form.markup if marker]
    markers += [marker for one in FORMATS for marker in (one.opening, one.closing)]
    words = [*markers, *(f'"{word}":' for word in _WORDS), "true", "null", "\\u", "1e999", "<![CDATA[", "]]>"]
    (folder / "words").write_text(
        "".join('"' + "".join(f"\\x{byte:02x}" for byte in word.encode()) + '"\n' for word in words)
    )
    flags = [
        f"-max_total_time={seconds}",
        f"-dict={folder}/words",
        f"-artifact_prefix={folder}/",
        "-max_len=2048",
        "-timeout=20",
    ]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], getattr(targets, name))
    atheris.Fuzz()


parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
parser.add_argument("target", nargs="?", choices=_TARGETS, help="(default: each in turn)")
parser.add_argument("--seconds", type=int, default=600, help="for each target (default: %(default)s)")
arguments = parser.parse_args()
if arguments.target:
    _fuzz(arguments.target, arguments.seconds)
for target in _TARGETS:  # atheris ends its process
    subprocess.run([sys.executable, "-m", "tests.fuzz", target, f"--seconds={arguments.seconds}"], check=True)
