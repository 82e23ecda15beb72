"""The one decode loop. Plain decoding is the tree of one row."""

from collections.abc import Iterator

from litert_executor.decoding.acceptance import accept
from litert_executor.decoding.drafting import Drafting
from litert_executor.decoding.options import GenerateOptions
from litert_executor.decoding.results import Piece, Result
from litert_executor.decoding.sampler import Sampler
from litert_executor.decoding.sequence import TokenSequence
from litert_executor.decoding.stats import Meter
from litert_executor.decoding.widths import PassCosts
from litert_executor.executor.npu_executor import NpuExecutor


def decode(
    executor: NpuExecutor, sequence: TokenSequence, options: GenerateOptions, costs: PassCosts, *, repeatable: bool
) -> Iterator[Piece]:
    """Yields only between passes, when other calls may use the executor."""
    meter, sampler, drafting = Meter(), Sampler(options), Drafting(options, executor, costs)
    prompt, text = list(sequence.tokens), []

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
        tree, width = drafting.propose(sequence)
        if executor.tokens != (cached := sequence.tokens[:-1]):  # the drafter has used the model itself
            executor.prefill(cached[executor.rewind_for(cached, repeatable=repeatable) :])
        meter.lap("draft")

        graph_seconds = executor.graph_seconds
        scores = executor.verify(tree, width)
        costs.record(width, executor.slots, meter.lap("buffers", executor.graph_seconds - graph_seconds))
        path, tokens = accept(tree, scores, sampler, len(sequence.tokens))
        meter.lap("accept")
        path = path[: sequence.extend(tokens)]  # stop rules may cut the run short
        meter.lap("text")
        executor.commit(path)
        meter.count_pass(tree, width, len(path))
        meter.lap("commit")
        drafting.observe(tree, scores, path)
        meter.lap("draft")

    text.append(sequence.take_text())
    stats = meter.stats(executor.accelerator, drafting.name)
    yield Piece(text[-1], Result("".join(text), sequence.tokens[len(prompt) :], prompt, sequence.finish_reason, stats))
