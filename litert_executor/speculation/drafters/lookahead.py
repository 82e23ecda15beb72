"""Lookahead decoding, laid out to fit the width of the pass."""

from litert_executor.drafters.lookahead import Layout, LookaheadDrafter
from litert_executor.errors import OptionError
from litert_executor.speculation.proposer import Proposer, Setup


def make(setup: Setup) -> Proposer | None:
    if not setup.takes_trees:
        raise OptionError(
            "Lookahead needs trees, and this bundle's graphs verify only chains. Use the drafter 'auto'.",
            option="drafter",
        )
    options, widths = setup.options, setup.widths
    rows, given = options.width or widths[-1], (options.lookahead_n, options.lookahead_w, options.lookahead_g)
    layout = Layout.fitting(rows, *given)
    if layout.rows <= rows:
        return Proposer(LookaheadDrafter(layout, from_text=not options.lookahead_unseeded))
    if not any(given):
        return None  # as with any drafter, one row leaves no room for drafts
    wide_enough = next((width for width in widths if width >= layout.rows), None)
    listed = ",".join(map(str, [*widths[1:], layout.rows]))
    raise OptionError(
        f"Lookahead with N={layout.ngram}, W={layout.window} and G={layout.guesses} takes (N-1)(W+G) = {layout.rows} "
        f"rows, but {'width is' if options.width else 'the widest pass of this bundle has'} {rows}. Lower them, or "
        + (f"use width {wide_enough}." if wide_enough else f"convert with --widths {listed}."),
        option="width",
    )
