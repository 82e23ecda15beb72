"""The one decode loop. Plain decoding is the tree of one row."""

from collections.abc import Iterator

from litert_executor.decoding.acceptance import accept
from litert_executor.decoding.drafting import Drafting
from litert_executor.decoding.results import Piece, Result
from litert_executor.decoding.sampler import Sampler
from litert_executor.decoding.sequence import TokenSequence
from litert_executor.decoding.stats import Meter
from litert_executor.executor.npu_executor import NpuExecutor


def decode(
    executor: NpuExecutor, sequence: TokenSequence, sampler: Sampler, drafting: Drafting, *, repeatable: bool
) -> Iterator[Piece]:
    """Yields only between passes, when other calls may use the executor."""
    meter, prompt, text = Meter(lambda: executor.graph_seconds), list(sequence.tokens), []

    meter.reused_tokens = executor.rewind_for(prompt, repeatable=repeatable)
    logits = executor.prefill(prompt[meter.reused_tokens :])
    sequence.extend([sampler.draw(logits, len(prompt))])
    drafting.start(prompt)
    meter.lap("prefill")

    while not sequence.finish_reason:
        if new_text := sequence.take_text():
            text.append(new_text)
            yield Piece(new_text)
            meter.restart()
        _recache(executor, sequence, repeatable)
        tree, width = drafting.propose(sequence)
        _recache(executor, sequence, repeatable)
        meter.lap("draft", in_graphs="draft_graphs")

        scores = executor.verify(tree, width)
        drafting.record_cost(width, meter.lap("buffers", in_graphs="graphs"))
        path, tokens = accept(tree, scores, sampler, len(sequence.tokens))
        meter.lap("accept")
        path = path[: sequence.extend(tokens)]  # stop rules may cut the run short
        meter.lap("text")
        executor.commit(path)
        meter.count_pass(tree, width, path, drafting.sources(tree))
        meter.lap("commit")
        drafting.observe(tree, scores, path)
        meter.lap("draft")

    text.append(sequence.take_text())
    stats = meter.stats(executor.accelerator)
    yield Piece(text[-1], Result("".join(text), sequence.tokens[len(prompt) :], prompt, sequence.finish_reason, stats))


def _recache(executor: NpuExecutor, sequence: TokenSequence, repeatable: bool) -> None:
    """The stream's reader, or the drafter, may have used the executor itself."""
    if executor.tokens != (cached := sequence.tokens[:-1]):
        executor.prefill(cached[executor.rewind_for(cached, repeatable=repeatable) :])
