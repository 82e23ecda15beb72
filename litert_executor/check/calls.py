"""The checks that go through the executor's own calls: agreement, borders, drafts and fused attention."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from litert_executor.check import sketches
from litert_executor.check.comparison import Judge, judge_of_drafts
from litert_executor.check.golden import Golden
from litert_executor.check.report import Case
from litert_executor.check.sketches import Sketches
from litert_executor.executor.batch import common_prefix_length
from litert_executor.executor.draft_step import Guess
from litert_executor.executor.executor import Executor
from litert_executor.executor.tree import DraftTree

DEPTH = 2  # of the chains that a golden holds
_RUN_UP = 3  # tokens that each route takes in its own way
_DRAFTS = 3
_NO_DIFFERENCE = 1e-30  # as a tolerance, which is divided by
_KEPT_GAIN, _LUCK = 0.75, 0.05  # of the golden's accepted drafts a pass, and what near ties may cost on top


def chain(executor: Executor, tokens: Sequence[int]) -> list[Guess]:
    """The head's steps, when these tokens follow the cached ones."""
    guesses: list[Guess] = []
    for token in tokens:
        guess = executor.draft(token, guesses[-1].hidden_state if guesses else None)
        guesses.append(guess._replace(tokens=guess.tokens.copy()))
    return guesses


def roots(executor: Executor, golden: Golden) -> dict[int, int]:
    """The last of the golden's in each size of cache that has one."""
    usable = [root for root in golden.draft_roots if _RUN_UP < root <= executor.context - DEPTH]
    return {min(size for size in executor.cache_sizes if size >= root): root for root in usable}


def drafts_at(golden: Golden, root: int) -> Sketches:
    first = DEPTH * golden.draft_roots.index(root)
    return {name: rows[first : first + DEPTH] for name, rows in golden.drafts.items()}


def advance(executor: Executor, tokens: Sequence[int], keep: int) -> NDArray[np.float32]:
    """Caches `tokens`, keeping at most `keep` of those that are there. Returns the last one's logits."""
    executor.truncate(min(keep, common_prefix_length(executor.tokens, list(tokens[:-1]))))
    return executor.prefill(tokens[len(executor.tokens) :])


def check_agreement(
    executor: Executor, golden: Golden, tolerances: tuple[float, float], head: str | None
) -> list[Case]:
    """Reaches one position by decode, by prefill and by each width of verify, and drafts from there.

    `tolerances` are those against the bundle itself and against the golden.
    """
    judge, cases = Judge(golden.trace, tolerances[0]), []
    is_same_head = executor.has_drafter and head == golden.head
    for size in executor.cache_sizes:
        if (root := roots(executor, golden).get(size)) is None:
            reason = f"the golden, of {len(golden.tokens):,} tokens, has no drafts in the cache of {size:,} slots"
            cases += [Case(check, f"{size} slots", skipped=reason) for check in ("agreement", "drafter")]
            continue
        tokens, first = golden.tokens[:root], dict[str, Sketches]()
        for width in (1, 0, *executor.widths[1:]):
            route = {1: "decode", 0: "prefill"}.get(width, f"verify of {width} rows")
            found = sketches.of_logits(_reach(executor, tokens, width)[None], golden.top_tokens[root - 1 : root])
            fault = judge.difference(found, first.setdefault("logits", found), [root - 1], "decode")
            cases += [Case("agreement", f"{route} in {executor.slots} slots", fault)] if width != 1 else []
            if executor.has_drafter:
                drafter = executor.draft_pipelines()[0].drafter
                found = sketches.of_guesses(
                    chain(executor, golden.tokens[root : root + DEPTH]), executor.vocabulary_size
                )
                expected = drafts_at(golden, root) if is_same_head else first.setdefault("drafts", found)
                drafts = judge_of_drafts(golden.drafts if is_same_head else expected, tolerances[is_same_head], drafter)
                other = "the golden" if is_same_head else "its own run after decode"
                fault = drafts.difference(found, expected, range(root, root + DEPTH), other)
                cases.append(Case("drafter", f"{drafter.name} after {route}", fault))
    if not executor.has_drafter:
        cases = [case for case in cases if case.check != "drafter"]
        cases.append(Case("drafter", "all", skipped="the bundle has no MTP head"))
    return cases


def check_borders(executor: Executor, golden: Golden, judge: Judge) -> Iterator[Case]:
    """Prompts that end around the end of a chunk, from an empty cache, and around the end of each cache."""
    of_chunks = {count for rows in executor.prefill_lengths for count in (rows - 1, rows, rows + 1, 3 * rows + 1)}
    of_caches = {size + step for size in executor.cache_sizes for step in (-1, 0, 1)}
    for count in sorted(of_chunks | of_caches):
        if len(golden.tokens) < count <= executor.context:
            yield Case(
                "borders", f"a prompt of {count} tokens", skipped=f"the golden has {len(golden.tokens):,} tokens"
            )
        elif 0 < count <= executor.context:
            logits = advance(executor, golden.tokens[:count], keep=0 if count in of_chunks else count - _RUN_UP)
            found = sketches.of_logits(logits[None], golden.top_tokens[count - 1 : count])
            expected = {name: golden.trace[name][count - 1 : count] for name in found}
            fault = judge.difference(found, expected, [count - 1], "the golden")
            yield Case("borders", f"a prompt of {count} tokens", fault)


def check_fused(executor: Executor, golden: Golden, tolerance: float, head: str | None) -> list[Case]:
    """Holds the CPU's fused attention to the golden, and each route through it to the very same logits."""
    if not executor.backend.is_batch_invariant:
        return [Case("fused attention", "all", skipped="it cannot be used here")]
    cases = [*check_borders(executor, golden, Judge(golden.trace, tolerance))]
    cases += check_agreement(executor, golden, (_NO_DIFFERENCE, tolerance), head)
    return [dataclasses.replace(case, check="fused attention") for case in cases if not case.skipped]


def speculate(executor: Executor, prompt: Sequence[int], answer: Sequence[int]) -> list[int]:
    """The tokens and the passes of chains of three drafts. The answer is fed in, so a near tie changes little."""
    advance(executor, prompt, keep=0)
    rest, passes = list(answer), 0
    while len(rest) > _DRAFTS:
        guessed = [int(one.tokens[one.probabilities.argmax()]) for one in chain(executor, rest[:_DRAFTS])]
        kept = 1 + common_prefix_length(guessed, rest[1:])
        for begin in range(0, kept, executor.widths[-1]):
            executor.verify(tree := DraftTree.chain(rest[begin:kept][: executor.widths[-1]]))
            executor.commit(range(len(tree)))
        rest, passes = rest[kept:], passes + 1
    return [len(answer) - len(rest), passes]


def check_acceptance(executor: Executor, golden: Golden) -> Case:
    if golden.head is None:
        return Case("acceptance", "the head", skipped="the golden's bundle had no MTP head")
    if not executor.has_drafter:
        return Case("acceptance", "the head", "is missing, though the golden's bundle had one")
    fitting = [index for index, texts in enumerate(golden.answers) if sum(map(len, texts)) <= executor.context]
    before = _tokens_per_pass([golden.counts[index] for index in fitting])
    if (least := 1 + _KEPT_GAIN * (before - 1) - _LUCK) <= 1:
        reason = "the golden's head had hardly a draft accepted" if fitting else "the golden's answers are too long"
        return Case("acceptance", "the head", skipped=reason)
    now = _tokens_per_pass([speculate(executor, *golden.answers[index]) for index in fitting])
    text = f"gives {now:.2f} tokens per pass, and the golden's {before:.2f}"
    return Case("acceptance", "the head", text if now < least else None, note=f"it {text}")


def _tokens_per_pass(counts: Sequence[Sequence[int]]) -> float:
    return sum(tokens for tokens, _ in counts) / max(sum(passes for _, passes in counts), 1)


def _reach(executor: Executor, tokens: Sequence[int], width: int) -> NDArray[np.float32]:
    """Caches `tokens`, the last few in passes of `width` rows, or by prefill if that is 0."""
    if not width:
        return advance(executor, tokens, keep=max(len(tokens) - executor.prefill_lengths[-1] + 1, 0))
    count = min(_RUN_UP, (width + 1) // 2)
    advance(executor, tokens[:-count], keep=len(tokens))
    if not executor.takes_trees:
        logits = executor.verify(DraftTree.chain(tokens[-count:]), width).logits[-1]
        executor.commit(range(count))
        return logits
    # Each true token but the root comes after a false sibling, so the path is not the first rows.
    rows, parents = [tokens[-count]], [-1]
    for token in tokens[len(tokens) - count + 1 :]:
        parents += [len(rows) - 1] * 2
        rows += [(token + 1) % executor.vocabulary_size, token]
    logits = executor.verify(DraftTree(rows, parents), width).logits[-1]
    executor.commit(range(0, len(rows), 2))
    return logits
