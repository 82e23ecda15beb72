"""The checks that go through the executor's own calls: agreement, borders, the drafter and its acceptance."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from drafters.mtp import Guess
from drafters.tree import DraftTree
from litert_executor.executor.executor import Executor
from litert_executor.executor.snapshot import shared_length
from litert_executor.regression import sketches
from litert_executor.regression.golden import Golden
from litert_executor.regression.judge import Judge
from litert_executor.regression.report import Case
from litert_executor.regression.sketches import Sketches

DEPTH = 2  # of the chains that a golden holds
_RUN_UP = 3  # tokens that each route takes in its own way
_DRAFTS = 3
_KEPT_GAIN, _LUCK = 0.75, 0.05  # of the golden's accepted drafts a pass, and what near ties may cost on top


def chain(executor: Executor, tokens: Sequence[int]) -> list[Guess]:
    """The head's steps, when these tokens follow the cached ones."""
    guesses: list[Guess] = []
    for token in tokens:
        guess = executor.draft(token, guesses[-1].activations if guesses else None)
        guesses.append(guess._replace(tokens=guess.tokens.copy()))
    return guesses


def roots(executor: Executor, golden: Golden) -> list[int]:
    """The last of the golden's in each size of cache."""
    usable = [root for root in golden.draft_roots if _RUN_UP < root <= executor.context - DEPTH]
    return sorted({max(found) for size in executor.cache_sizes if (found := [r for r in usable if r <= size])})


def drafts_at(golden: Golden, root: int) -> Sketches:
    first = DEPTH * golden.draft_roots.index(root)
    return {name: rows[first : first + DEPTH] for name, rows in golden.drafts.items()}


def advance(executor: Executor, tokens: Sequence[int], keep: int) -> NDArray[np.float32]:
    """Caches `tokens`, keeping at most `keep` of those that are there. Returns the last one's logits."""
    executor.truncate(min(keep, shared_length(executor.tokens, tokens[:-1])))
    return executor.prefill(tokens[len(executor.tokens) :])


def check_agreement(
    executor: Executor, golden: Golden, tolerances: tuple[float, float], head: str | None
) -> list[Case]:
    """Reaches one position by decode, by prefill and by each width of verify, and drafts from there.

    `tolerances` are those against the bundle itself and against the golden.
    """
    judge, cases = Judge(golden.trace, tolerances[0]), []
    is_same_head = executor.has_drafter and head == golden.head
    for root in roots(executor, golden):
        tokens, first = golden.tokens[:root], dict[str, Sketches]()
        for width in (1, 0, *executor.widths[1:]):
            route = {1: "decode", 0: "prefill"}.get(width, f"verify of {width} rows")
            found = sketches.of_logits(_reach(executor, tokens, width)[None], golden.top_tokens[root - 1 : root])
            fault = judge.difference(found, first.setdefault("logits", found), [root - 1], "decode")
            cases += [Case("agreement", f"{route} in {executor.slots} slots", fault)] if width != 1 else []
            if executor.has_drafter:
                found = sketches.of_guesses(
                    chain(executor, golden.tokens[root : root + DEPTH]), executor.vocabulary_size
                )
                expected = drafts_at(golden, root) if is_same_head else first.setdefault("drafts", found)
                drafts = Judge(golden.drafts if is_same_head else expected, tolerances[is_same_head])
                other = "the golden" if is_same_head else "its own run after decode"
                fault = drafts.difference(found, expected, range(root, root + DEPTH), other)
                cases.append(Case("drafter", f"{executor.draft_pipeline().drafter.name} after {route}", fault))
    return cases + ([] if executor.has_drafter else [Case("drafter", "all", skipped="the bundle has no MTP head")])


def check_borders(executor: Executor, golden: Golden, judge: Judge) -> Iterator[Case]:
    """Prompts that end around the end of a chunk, from an empty cache, and around the end of each cache."""
    of_chunks = {count for rows in executor.prefill_lengths for count in (rows - 1, rows, rows + 1, 3 * rows + 1)}
    of_caches = {size + step for size in executor.cache_sizes for step in (-1, 0, 1)}
    for count in sorted(of_chunks | of_caches):
        if 0 < count <= min(len(golden.tokens), executor.context):
            logits = advance(executor, golden.tokens[:count], keep=0 if count in of_chunks else count - _RUN_UP)
            found = sketches.of_logits(logits[None], golden.top_tokens[count - 1 : count])
            expected = {name: golden.trace[name][count - 1 : count] for name in found}
            fault = judge.difference(found, expected, [count - 1], "the golden")
            yield Case("borders", f"a prompt of {count} tokens", fault)


def tokens_per_pass(executor: Executor, answers: Sequence[Sequence[Sequence[int]]]) -> float:
    """What chains of three drafts would give on these answers. They are fed in, so a near tie changes little."""
    passes = tokens = 0
    for prompt, answer in answers:
        executor.truncate(0)
        executor.prefill(prompt[: executor.context - 1])
        rest = list(answer[: executor.context - len(executor.tokens)])
        while len(rest) > _DRAFTS:
            guessed = [int(one.tokens[one.probabilities.argmax()]) for one in chain(executor, rest[:_DRAFTS])]
            kept = 1 + shared_length(guessed, rest[1:])
            for begin in range(0, kept, executor.widths[-1]):
                executor.verify(tree := DraftTree.chain(rest[begin:kept][: executor.widths[-1]]))
                executor.commit(range(len(tree)))
            passes, tokens, rest = passes + 1, tokens + kept, rest[kept:]
    return tokens / passes if passes else 1.0


def check_acceptance(executor: Executor, golden: Golden) -> Case:
    if golden.tokens_per_pass is None:
        return Case("acceptance", "the head", skipped="the golden's bundle had no MTP head")
    if not executor.has_drafter:
        return Case("acceptance", "the head", "is missing, though the golden's bundle had one")
    now = tokens_per_pass(executor, golden.answers)
    text = f"gives {now:.2f} tokens per pass, and the golden's {golden.tokens_per_pass:.2f}"
    has_fallen = now - 1 < _KEPT_GAIN * (golden.tokens_per_pass - 1) - _LUCK
    return Case("acceptance", "the head", text if has_fallen else None, note=f"it {text}")


def _reach(executor: Executor, tokens: Sequence[int], width: int) -> NDArray[np.float32]:
    """Caches `tokens`, the last few in passes of `width` rows, or by prefill if that is 0."""
    if not width:
        return advance(executor, tokens, keep=max(len(tokens) - executor.prefill_lengths[-1] + 1, 0))
    count = min(_RUN_UP, (width + 1) // 2)
    advance(executor, tokens[:-count], keep=len(tokens))
    # Each true token but the root comes after a false sibling, so the path is not the first rows.
    rows, parents = [tokens[-count]], [-1]
    for token in tokens[len(tokens) - count + 1 :]:
        parents += [len(rows) - 1] * 2
        rows += [(token + 1) % executor.vocabulary_size, token]
    logits = executor.verify(DraftTree(rows, parents), width).logits[-1]
    executor.commit(range(0, len(rows), 2))
    return logits
