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
    """Yields only between passes, when other calls may use the executor."""
    meter, prompt, text = Meter(lambda: executor.graph_seconds), list(sequence.tokens), []

    def recache() -> tuple[int, int]:
        """The stream's reader, or the drafter, may have used the executor itself."""
        if executor.revision != revision and executor.tokens != (cached := sequence.tokens[:-1]):
            executor.prefill(cached[executor.rewind_for(cached, repeatable=repeatable) :])
        return executor.revision

    meter.reused_tokens = executor.rewind_for(prompt, repeatable=repeatable)
    logits = executor.prefill(prompt[meter.reused_tokens :])
    revision = executor.revision
    sequence.extend([sampler.draw(logits, len(prompt))])
    drafting.start(prompt)
    meter.lap("prefill")

    while not sequence.finish_reason:
        if (piece := sequence.take_piece()).text:
            text.append(piece.text)
            yield piece
            meter.restart()
        revision = recache()
        tree, width = drafting.propose(sequence)
        revision = recache()
        meter.lap("draft", in_graphs="draft_graphs")

        scores = executor.score(tree, width)
        drafting.record_cost(width, meter.lap("buffers", in_graphs="graphs"))
        path, tokens = accept(tree, scores, sampler, len(sequence.tokens))
        meter.lap("accept")
        kept = sequence.extend(tokens, [drafting.sources[row][0] for row in path[1:]])  # stop rules may cut the run
        meter.lap("text")
        executor.commit(path[:kept])
        revision = executor.revision
        meter.count_pass(tree, width, path[:kept], drafting.sources)
        meter.lap("commit")
        drafting.observe(tree, scores, path[:kept])
        meter.lap("draft")

    last, stats = sequence.take_piece(), meter.stats(executor.accelerator)
    result = Result("".join(text) + last.text, sequence.tokens[len(prompt) :], prompt, sequence.finish_reason, stats)
    yield Piece(last.text, result, last.drafted_by)
