"""Chooses prompts, and turns them into requests that every engine gets alike."""

import argparse
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import litert_executor as lx
from benchmarks.exports import our_bundle
from benchmarks.harness import cached, digest
from benchmarks.worker import ROOT, Request

_BUILT_IN = Path(__file__).with_name("prompts.jsonl")  # model-written
# Spec-Bench's chat questions carry MT-Bench's eight categories, which count as one.
_MT_BENCH = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}
_LEAST_DOCUMENT_CHARACTERS = 1000
_MOST_CHARACTERS_A_TOKEN = 8
_TASK = "\n\nSummarize the text above."


def questions(arguments: argparse.Namespace) -> list[str]:
    """`--count` different prompts of up to `--characters`, from each category in turn."""
    categories = _read(arguments.prompts).values()
    fitting = [[text for text in texts if len(text) <= arguments.characters] for texts in categories]
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*fitting))
    different = [text for text in dict.fromkeys(in_turn) if text]
    if len(different) < arguments.count:
        sys.exit(
            f"Only {len(different)} prompts have at most {arguments.characters} characters, and --count is "
            f"{arguments.count}. Lower it, or give more --prompts."
        )
    return different[: arguments.count]


def question_tokens(arguments: argparse.Namespace) -> list[list[int]]:
    with lx.load(our_bundle(arguments)) as llm:
        return [_chat_tokens(llm, number, text) for number, text in enumerate(questions(arguments), start=1)]


def document_tokens(arguments: argparse.Namespace, length: int, count: int = 1) -> list[list[int]]:
    """Prompts of about `length` tokens that ask for a summary. Their text is the long prompts, and then the manual."""
    prompts = itertools.chain.from_iterable(_read(arguments.prompts).values())
    texts = [text for text in prompts if len(text) >= _LEAST_DOCUMENT_CHARACTERS]
    texts += [page.read_text() for page in sorted((ROOT / "docs").glob("*.md"))]
    source = "\n\n".join(texts)
    documents = []
    with lx.load(our_bundle(arguments)) as llm:
        for number in range(1, count + 1):
            room = length - len(_chat_tokens(llm, number, _TASK))
            tokens = llm.tokenize(source[: _MOST_CHARACTERS_A_TOKEN * length], raw=True)
            if len(tokens) < room:
                sys.exit(f"There is too little text for {count} documents of {length:,} tokens. Give long --prompts.")
            text = llm.detokenize(tokens[:room])
            documents.append(_chat_tokens(llm, number, text + _TASK))
            source = source[len(text) :]
    return documents


def requests(arguments: argparse.Namespace, prompts: Sequence[list[int]]) -> list[Request]:
    """Answers the prompts once, untimed, to learn how many tokens the peers must draw."""
    bundle = our_bundle(arguments)

    def answer() -> list[Request]:
        with lx.load(bundle, threads=arguments.threads) as llm:
            results = llm.generate_batch(prompts, max_tokens=arguments.max_tokens)
            return [
                Request(tokens=tokens, text=llm.detokenize(tokens), answer_length=1 + result.stats.decode_tokens)
                for tokens, result in zip(prompts, results, strict=True)
            ]

    key = digest([bundle.resolve(), bundle.stat().st_mtime, prompts, arguments.max_tokens])
    return cached(arguments.folder / "requests" / f"{key}.json", answer)


def _chat_tokens(llm: lx.Model, number: int, text: str) -> list[int]:
    """The system message opens with the number, or we would reuse a long prefix that the peers prefill."""
    system = {"role": "system", "content": f"{number}. You are a helpful assistant."}
    return llm.tokenize([system, {"role": "user", "content": text}])


def _read(path: Path | None) -> dict[str, list[str]]:
    """The prompts of a file in Spec-Bench's format, by category."""
    categories: dict[str, list[str]] = {}
    for line in (path or _BUILT_IN).read_text().split("\n"):
        if line.strip():
            row = json.loads(line)
            category = "chat" if row["category"] in _MT_BENCH else row["category"]
            categories.setdefault(category, []).append(row["turns"][0])
    return categories
