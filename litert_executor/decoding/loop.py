"""The one decode loop. Plain decoding is the tree of one row."""

from collections.abc import Iterator

from litert_executor.decoding.acceptance import accept
from litert_executor.decoding.drafting import Drafting
from litert_executor.decoding.results import Piece, Result
from litert_executor.decoding.sampler import Sampler
from litert_executor.decoding.sequence import TokenSequence
from litert_executor.decoding.stats import Meter
from litert_executor.executor.executor import Executor


def decode(
    executor: Executor, sequence: TokenSequence, sampler: Sampler, drafting: Drafting, *, repeatable: bool
) -> Iterator[Piece]:
    """Yields only between passes, when other calls may use the executor. Once cancelled, it leaves that alone."""
    meter, prompt, text = Meter(lambda: executor.graph_seconds), list(sequence.tokens), []
    revision = None

    def is_cached() -> bool:
        """The stream's reader, or the drafter, may have used the executor itself. Only a cancel makes this false."""
        nonlocal revision
        if sequence.goes_on():
            if executor.revision != revision and not (executor.tokens == sequence.tokens[:-1] and executor.can_draft):
                cached = sequence.tokens[:-1]
                rest = cached[executor.rewind_for(cached, repeatable=repeatable) :]
                executor.prefill_unless(rest, sequence.is_cancelled)
            revision = executor.revision
        return sequence.goes_on()

    if sequence.goes_on():
        meter.reused_tokens = executor.rewind_for(prompt, repeatable=repeatable)
        if (logits := executor.prefill_unless(prompt[meter.reused_tokens :], sequence.is_cancelled)) is not None:
            sequence.extend([sampler.draw(logits, len(prompt))], is_complete=sampler.is_complete)
            drafting.start(prompt)
    meter.lap("prefill")

    while sequence.goes_on():
        if (piece := sequence.take_piece()).text:
            text.append(piece.text)
            yield piece
            meter.restart()
        if not is_cached():
            break
        tree, width = drafting.propose(sequence)
        if not is_cached():
            break
        meter.lap("draft", in_graphs="draft_graphs")

        scores = executor.score(tree, width)
        drafting.record_cost(width, meter.lap("buffers", in_graphs="graphs"))
        path, tokens = accept(tree, scores, sampler, len(sequence.tokens))
        meter.lap("accept")
        drafters = [drafting.sources[row][0] for row in path[1:]]
        path = path[: sequence.extend(tokens, drafters, is_complete=sampler.is_complete)]  # stop rules may cut the run
        meter.lap("text")
        executor.commit(path)
        revision = executor.revision
        meter.count_pass(tree, width, path, drafting.sources)
        meter.lap("commit")
        drafting.observe(tree, scores, path)
        meter.lap("draft")

    assert sequence.finish_reason
    last, answer, stats = sequence.take_piece(), sequence.tokens[len(prompt) :], meter.stats(executor.accelerator)
    logprobs = None if sampler.logprobs is None else sampler.logprobs[: len(answer)]
    result = Result("".join(text) + last.text, answer, prompt, sequence.finish_reason, stats, logprobs)
    yield Piece(last.text, result, last.drafted_by)
