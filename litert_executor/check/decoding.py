"""The checks that decode through the executor's own calls: borders, agreement, drafter, acceptance, fused attention."""

import dataclasses
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from litert_executor.backends.litert.graph import Signature
from litert_executor.bundle import contract, cpu_layout
from litert_executor.bundle.bundle import Bundle
from litert_executor.check.golden import Comparator, Golden, Sketches, sketch_guesses, sketch_logits
from litert_executor.check.report import Case
from litert_executor.executor.batch import common_prefix_length
from litert_executor.executor.draft_step import Guess
from litert_executor.executor.executor import Executor
from litert_executor.executor.npu_executor import NpuExecutor
from litert_executor.executor.tree import DraftTree
from litert_executor.graph import outline
from litert_executor.store import storage

DRAFT_DEPTH = 2  # of the chains in a golden
_ROUTE_TOKENS = 3  # before a position, which each route to it runs in its own way
_ACCEPTANCE_DRAFTS = 3  # in each chain of the acceptance check
_MIN_ACCEPTED_SHARE = 0.75  # of the golden's accepted drafts a pass
_NEAR_TIE_ALLOWANCE = 0.05  # in tokens a pass
_EXACT = 1e-30  # a tolerance is divided by, so it cannot be 0


def head_id(bundle: Bundle) -> str | None:
    """Identifies the MTP head. Bundles of format 1, and those from other exporters, have no fingerprint of it."""
    if not bundle.has_head:
        return None
    manifest = bundle.manifest()
    return manifest.mtp_fingerprint or storage.short_hash(repr(manifest.mtp_tokens))


def prefill_text(executor: Executor, tokens: Sequence[int], max_reused: int) -> NDArray[np.float32]:
    """Makes `tokens` the cached text, and returns the last one's logits."""
    executor.truncate(min(max_reused, common_prefix_length(executor.tokens, list(tokens[:-1]))))
    return executor.prefill(tokens[executor.length :])


def draft_chain(executor: Executor, tokens: Sequence[int]) -> list[Guess]:
    """The head's steps when these tokens follow the cached ones."""
    guesses: list[Guess] = []
    for token in tokens:
        guess = executor.draft(token, guesses[-1] if guesses else None)
        guesses.append(guess._replace(tokens=guess.tokens.copy()))
    return guesses


def draft_at(executor: Executor, text: Sequence[int], root: int, depth: int = DRAFT_DEPTH) -> list[Guess]:
    """The head's steps along a text, from the position `root` on."""
    prefill_text(executor, text[:root], max_reused=root)
    return draft_chain(executor, text[root : root + depth])


def draft_roots(executor: Executor, golden: Golden) -> dict[int, int]:
    """For each cache size that has any, the last position at which the golden has drafts."""
    usable = [root for root in golden.draft_roots if _ROUTE_TOKENS < root <= executor.context - DRAFT_DEPTH]
    return {executor.backend.smallest_size(root): root for root in usable}


def check_borders(executor: Executor, golden: Golden, comparator: Comparator) -> Iterator[Case]:
    """Tries prompts that end around the end of a prefill chunk, and around the end of each cache size."""
    near_chunks = {length for rows in executor.prefill_lengths for length in (rows - 1, rows, rows + 1, 3 * rows + 1)}
    near_caches = {size + offset for size in executor.cache_sizes for offset in (-1, 0, 1)}
    for length in sorted(one for one in near_chunks | near_caches if 0 < one <= executor.context):
        subject = f"a prompt of {length} tokens"
        if length > len(golden.tokens):
            yield Case("borders", subject, skipped=f"the golden has {len(golden.tokens):,} tokens")
            continue
        max_reused = 0 if length in near_chunks else length - _ROUTE_TOKENS
        logits = prefill_text(executor, golden.tokens[:length], max_reused)
        actual = sketch_logits(logits[None], golden.top_tokens[:length])
        yield Case("borders", subject, comparator.difference(actual, golden.expected(actual, length), [length - 1]))


def check_agreement(
    executor: NpuExecutor, golden: Golden, own_tolerance: float, golden_tolerance: float
) -> Iterator[Case]:
    """In each cache size, reaches one position by decode, by prefill and by each width of verify, and drafts there."""
    roots = draft_roots(executor, golden)
    for size in executor.cache_sizes:
        if size in roots:
            yield from _check_routes(executor, golden, roots[size], own_tolerance, golden_tolerance)
            continue
        reason = f"the golden, of {len(golden.tokens):,} tokens, has no drafts in the cache of {size:,} slots"
        yield Case("agreement", f"{size} slots", skipped=reason)
        if executor.has_drafter:
            yield Case("drafter", f"{size} slots", skipped=reason)
    if not executor.has_drafter:
        yield Case("drafter", "all", skipped="the bundle has no MTP head")


def _check_routes(
    executor: NpuExecutor, golden: Golden, root: int, own_tolerance: float, golden_tolerance: float
) -> Iterator[Case]:
    routes = {"decode": 1, "prefill": None} | {f"verify of {width} rows": width for width in executor.widths[1:]}
    logits: dict[str, Sketches] = {}
    drafts: dict[str, Sketches] = {}
    comparator = Comparator(golden.trace, own_tolerance)
    for route, width in routes.items():
        logits[route] = sketch_logits(_reach(executor, golden.tokens[:root], width)[None], golden.top_tokens[:root])
        if route != "decode":
            failure = comparator.difference(logits[route], logits["decode"], [root - 1], "decode")
            yield Case("agreement", f"{route} in {executor.slots} slots", failure)
        if not executor.has_drafter:
            continue

        drafter = executor.draft_pipelines()[0].drafter
        guesses = draft_chain(executor, golden.tokens[root : root + DRAFT_DEPTH])
        drafts[route] = sketch_guesses(guesses, executor.vocabulary_size)
        positions = range(root, root + DRAFT_DEPTH)
        if head_id(executor.bundle) == golden.head:
            first_row = DRAFT_DEPTH * golden.draft_roots.index(root)
            expected = {name: rows[first_row : first_row + DRAFT_DEPTH] for name, rows in golden.drafts.items()}
            to_golden = Comparator.for_drafter(drafter, golden.drafts, golden_tolerance)
            failure = to_golden.difference(drafts[route], expected, positions)
        else:
            to_itself = Comparator.for_drafter(drafter, drafts["decode"], own_tolerance)
            failure = to_itself.difference(drafts[route], drafts["decode"], positions, "its own run after decode")
        yield Case("drafter", f"{drafter.name} after {route}", failure)


def _reach(executor: Executor, tokens: Sequence[int], width: int | None) -> NDArray[np.float32]:
    """Caches `tokens`, and returns the last one's logits. The last few go in a pass of `width` rows, or by prefill."""
    if width is None:
        return prefill_text(executor, tokens, max_reused=max(len(tokens) - executor.prefill_lengths[-1] + 1, 0))
    count = min(_ROUTE_TOKENS, (width + 1) // 2)
    prefill_text(executor, tokens[:-count], max_reused=len(tokens))
    root, *later = tokens[-count:]
    rows = [root]
    parents = [-1]
    path = [0]
    for token in later:
        if executor.takes_trees:  # a wrong sibling comes first, so that the path is not simply the first rows
            rows.append((token + 1) % executor.vocabulary_size)
            parents.append(path[-1])
        rows.append(token)
        parents.append(path[-1])
        path.append(len(rows) - 1)
    logits = executor.verify(DraftTree(rows, parents), width).logits[-1]
    executor.commit(path)
    return logits


def check_fused(executor: NpuExecutor, golden: Golden, tolerance: float) -> list[Case]:
    """Compares the CPU's fused attention with the golden. Every route through it must give the very same logits."""
    if not executor.backend.is_batch_invariant:
        return [Case("fused attention", "all", skipped="it cannot be used here")]
    cases = [
        *check_borders(executor, golden, Comparator(golden.trace, tolerance)),
        *check_agreement(executor, golden, _EXACT, tolerance),
    ]
    return [dataclasses.replace(case, check="fused attention") for case in cases if not case.skipped]


def check_drafter_inputs(executor: NpuExecutor, golden: Golden, tolerance: float) -> Iterator[Case]:
    """Checks that the drafter's wide step agrees with its narrow one, and that neither has a stale input."""
    unread = outline.unread_inputs(executor.bundle, contract.MTP_DRAFTER)
    for root in draft_roots(executor, golden).values():
        first, second = draft_at(executor, golden.tokens, root, depth=2)
        steps = [pipeline.drafter for pipeline in executor.draft_pipelines()]
        if executor.runner.draft_width > 1:
            other = first._replace(hidden_state=-first.hidden_state)
            nodes = [(golden.tokens[root], other)] * (executor.runner.draft_width - 1)
            nodes.append((golden.tokens[root + 1], first))  # only the last row is compared
            guess = executor.runner.draft_nodes(executor.state, nodes)[-1]
            actual = sketch_guesses([guess], executor.vocabulary_size)
            expected = sketch_guesses([second], executor.vocabulary_size)
            comparator = Comparator.for_drafter(steps[-1], golden.drafts or expected, tolerance)
            failure = comparator.difference(actual, expected, [root + 1], steps[0].name)
            yield Case("drafter", f"the last row of {steps[-1].name}", failure)
        for step in steps:
            yield Case("drafter", f"the inputs of {step.name}", _stale_input(step, unread[step.name]))


def _stale_input(step: Signature, unread: Container[str]) -> str | None:
    """Changes each input in turn, and describes the first that changes no output. Those in `unread` need not."""

    def outputs() -> list[NDArray[Any]]:
        step.run()
        return [buffer.fetch().copy() for buffer in step.outputs.values()]

    unchanged = outputs()
    for name, buffer in step.inputs.items():
        if name in unread or name in (contract.INPUT_POS, cpu_layout.PARAMETERS):
            continue
        original = buffer.fetch().copy()
        for part, changed in _perturbations(name, original).items():
            buffer.write(changed)
            is_stale = all(map(np.array_equal, outputs(), unchanged))
            buffer.write(original)
            if is_stale:
                return f"include a stale one: nothing changes with {part}"
    return None


def _perturbations(name: str, values: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Changed copies of an input, by the part of it that differs."""
    if name == contract.ACTIVATIONS:
        signs = np.repeat(np.array([-1, 1], np.float32), values.shape[-1] // 2)
        return {f"the embedding in {name}": values * signs, f"the hidden states in {name}": values * -signs}
    if name in contract.MASKS:
        is_visible = np.arange(values.shape[-1]) == values.argmax()
        return {name: is_visible if values.dtype == bool else np.where(is_visible, 0, contract.MASKED)}
    return {name: -values}


def check_acceptance(executor: Executor, golden: Golden) -> Case:
    """Compares the head's tokens a pass with the golden's, on those of its answers that fit."""
    if golden.head is None:
        return Case("acceptance", "the head", skipped="the golden's bundle had no MTP head")
    if not executor.has_drafter:
        return Case("acceptance", "the head", "is missing, though the golden's bundle had one")
    fitting = [index for index, texts in enumerate(golden.answers) if sum(map(len, texts)) <= executor.context]
    before = _tokens_per_pass([golden.counts[index] for index in fitting])
    minimum = 1 + _MIN_ACCEPTED_SHARE * (before - 1) - _NEAR_TIE_ALLOWANCE
    if minimum <= 1:
        reason = "the golden's head had hardly a draft accepted" if fitting else "the golden's answers are too long"
        return Case("acceptance", "the head", skipped=reason)
    now = _tokens_per_pass([speculate(executor, *golden.answers[index]) for index in fitting])
    text = f"gives {now:.2f} tokens per pass, and the golden's {before:.2f}"
    return Case("acceptance", "the head", text if now < minimum else None, note=f"it {text}")


def speculate(executor: Executor, prompt: Sequence[int], answer: Sequence[int]) -> list[int]:
    """Counts the tokens and the passes of decoding with the head. The answer is forced, so near ties matter little."""
    prefill_text(executor, prompt, max_reused=0)
    rest = list(answer)
    passes = 0
    while len(rest) > _ACCEPTANCE_DRAFTS:
        guesses = draft_chain(executor, rest[:_ACCEPTANCE_DRAFTS])
        drafts = [int(guess.tokens[guess.probabilities.argmax()]) for guess in guesses]
        accepted = 1 + common_prefix_length(drafts, rest[1:])
        for start in range(0, accepted, executor.widths[-1]):
            chain = DraftTree.chain(rest[start:accepted][: executor.widths[-1]])
            executor.verify(chain)
            executor.commit(range(len(chain)))
        del rest[:accepted]
        passes += 1
    return [len(answer) - len(rest), passes]


def _tokens_per_pass(counts: Sequence[Sequence[int]]) -> float:
    return sum(tokens for tokens, _ in counts) / max(sum(passes for _, passes in counts), 1)
