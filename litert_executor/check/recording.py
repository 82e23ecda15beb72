"""Makes a golden from a run that is trusted."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from litert_executor.bundle.bundle import Bundle
from litert_executor.bundle.contract import Role
from litert_executor.check import calls, sketches
from litert_executor.check.golden import Golden
from litert_executor.check.signature_runner import Rig
from litert_executor.check.signatures import milliseconds
from litert_executor.check.sketches import Sketches
from litert_executor.executor.executor import Executor
from litert_executor.executor.npu_executor import PlainExecutor
from litert_executor.executor.tree import DraftTree
from litert_executor.store import storage
from litert_executor.text.language import Language
from litert_executor.text.options import PromptOptions
from litert_executor.text.prompt import encode_prompt

_LONGEST = 4096  # positions
_ANSWERS, _ANSWER_TOKENS = 4, 48


def record(executor: PlainExecutor, bundle: Bundle, language: Language, texts: Sequence[str]) -> Golden:
    """The text is `texts` over and over, to the end of the context."""
    manifest, length = bundle.manifest(), min(executor.context, _LONGEST)
    cycle = itertools.cycle(language.tokenizer.encode("\n\n".join(texts), add_start=True))
    rig = Rig(executor, bundle, [token % executor.vocabulary_size for token in itertools.islice(cycle, length)])
    top_tokens, passes = [], []
    for probe in rig.walk(Role.VERIFY, Role.DECODE):
        logits = rig.logits(probe)
        assert logits is not None
        best = np.argpartition(-logits, min(sketches.SIZE, logits.shape[-1]) - 1)[:, : sketches.SIZE]
        top_tokens.append(np.take_along_axis(best, np.take_along_axis(-logits, best, -1).argsort(), -1))
        passes.append(rig.sketched(probe, top_tokens[-1]))
    times = milliseconds(rig)

    # Each power of two and the points between, so that a cache of any size holds some.
    marks = {int(2 ** (step / 2)) for step in range(5, 25)} | {length}
    roots = sorted(mark - calls.DEPTH for mark in marks if mark <= length)
    golden = Golden(
        *(manifest.source, manifest.fingerprint, manifest.quantize, manifest.cache_scales),
        accelerator=executor.accelerator,
        head=head_of(bundle),
        tokens=rig.tokens,
        top_tokens=np.concatenate(top_tokens).astype(np.int32),
        trace=_joined(passes),
        draft_roots=roots,
        drafts={},
        answers=[],
        milliseconds=times,
    )
    if not executor.has_drafter:
        return golden
    answers = [_answered(executor, language, text) for text in texts[:: max(len(texts) // _ANSWERS, 1)]]
    drafts = _joined([_drafts(executor, rig.tokens, root) for root in roots])
    counts = [calls.speculate(executor, prompt, answer) for prompt, answer in answers]
    return dataclasses.replace(golden, drafts=drafts, answers=answers, counts=counts)


def head_of(bundle: Bundle) -> str | None:
    """Bundles of format 1, and those from other exporters, have no fingerprint of their head."""
    manifest = bundle.manifest()
    return manifest.mtp_fingerprint or storage.short_hash(repr(manifest.mtp_tokens)) if bundle.has_head else None


def _drafts(executor: Executor, tokens: Sequence[int], root: int) -> Sketches:
    calls.advance(executor, tokens[:root], keep=root)
    return sketches.of_guesses(calls.chain(executor, tokens[root : root + calls.DEPTH]), executor.vocabulary_size)


def _answered(executor: Executor, language: Language, text: str) -> list[list[int]]:
    prompt = encode_prompt(text, language.tokenizer, language.template, PromptOptions(), context=_LONGEST)
    prompt = [token % executor.vocabulary_size for token in prompt[-(executor.context // 2) :]]
    answer = [int(calls.advance(executor, prompt, keep=0).argmax())]
    while len(answer) < min(_ANSWER_TOKENS, executor.context - len(prompt)):
        answer.append(int(executor.verify(DraftTree.chain(answer[-1:])).logits[0].argmax()))
        executor.commit([0])
    return [prompt, answer]


def _joined(parts: Sequence[Sketches]) -> Sketches:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
