"""Charges a run on the CPU the bytes that a compiled bundle would move, by Qualcomm's compiler's own count."""

import collections
import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import litert_executor as lx
from litert_executor.bundle import conformance, contract
from litert_executor.bundle.contract import Role
from litert_executor.executor.batch import BatchItem, Scored, SequenceState
from litert_executor.executor.draft_step import Guess, Node
from litert_executor.executor.model_runner import ModelRunner, narrowest
from litert_executor.graph.outline import signature_ports
from litert_executor.speculation.growth import Prices
from litert_executor.speculation.widths import PassCosts


class Costs:
    """The bytes that each signature of a compiled bundle moves."""

    def __init__(self, path: Path) -> None:
        bundle = lx.Bundle.open(path)
        manifest = bundle.manifest()
        if not manifest.traffic:
            sys.exit(f"{path} is not compiled for a Qualcomm chip. Give a bundle that is as --compiled.")
        self.chip = str(manifest.soc).removeprefix("qualcomm-").upper()
        self.recipe = recipe_of(bundle)
        self.traffic = manifest.traffic
        self.shapes = conformance.main_shapes(signature_ports(bundle, contract.MAIN))
        self.sizes = sorted({shape.slots for shape in self.shapes.values()})
        self._passes = {shape: self.traffic[name]["moved"] for name, shape in self.shapes.items()}

        self.drafter = drafter_of(bundle)
        self.steps: dict[tuple[int, int], int] = {}  # of the drafter from some nodes, by rows and slots
        self.blocks: dict[int, int] = {}  # of a block drafter from the root, by slots
        self.extensions: dict[int, int] = {}  # of an imported drafter's cache, by rows
        if self.drafter:
            ancestor_slots = contract.imported_slots(0, is_block=False) if manifest.imported_drafter else 0
            for name, ports in signature_ports(bundle, contract.MTP_DRAFTER).items():
                self._add_drafter_call(ports, self.traffic[name]["moved"], ancestor_slots)

    def slots(self, tokens: int) -> int:
        if tokens > self.sizes[-1]:
            sys.exit(f"{tokens:,} tokens run together, which --compiled has no slots for. Lower --characters.")
        return narrowest(tokens, self.sizes)

    def passes(self, tokens: int) -> dict[int, int]:
        """The bytes of each width of pass, with so many tokens in the cache."""
        return {
            shape.rows: moved
            for shape, moved in self._passes.items()
            if shape.slots == self.slots(tokens) and shape.role in (Role.DECODE, Role.VERIFY)
        }

    def _add_drafter_call(self, ports: conformance.Ports, moved: int, ancestor_slots: int) -> None:
        inputs = ports.inputs
        if contract.TAPS_INPUT in inputs:
            self.extensions[inputs[contract.TAPS_INPUT].shape[1]] = moved
            return
        slots = max((port.shape[2] for name, port in inputs.items() if _is_keys(name)), default=0)
        if contract.EMBEDDINGS in inputs:
            self.blocks[slots] = moved
            return
        rows = inputs[contract.ACTIVATIONS].shape[1]
        for size in [slots - ancestor_slots] if slots else self.sizes:  # a Markov head reads no cache
            self.steps[rows, size] = moved


def _is_keys(port: str) -> bool:
    return port.startswith(contract.cache_name("k", 0).removesuffix("0"))


def recipe_of(bundle: lx.Bundle) -> str:
    manifest = bundle.manifest()
    return f"{manifest.quantize} with an int8 cache" if manifest.int8_cache else manifest.quantize


def drafter_of(bundle: lx.Bundle) -> str | None:
    """The kind of a bundle's drafter, if it has one."""
    imported = bundle.manifest().imported_drafter
    if imported:
        return imported["kind"]
    return "MTP" if contract.MTP_DRAFTER in bundle.sections else None


class Meter:
    """Charges passes and the drafter's calls as a chip's, and makes a wide step from steps of one row."""

    def __init__(self, costs: Costs) -> None:
        self.counts = collections.Counter[str]()
        self._costs = costs
        self._cached = 0  # the tokens of all active sequences
        self._is_decoding = False  # in the last pass. Prefill is left out.

    @contextlib.contextmanager
    def watching(self, runner: ModelRunner) -> Iterator[None]:
        runner.draft_width = max((rows for rows, _ in self._costs.steps), default=1)
        activate, forward, commit = ModelRunner.activate, ModelRunner.forward, ModelRunner.commit
        draft, draft_nodes = ModelRunner.draft, ModelRunner.draft_nodes

        def watched_activate(runner: ModelRunner, states: Sequence[SequenceState], **options: bool) -> None:
            self._cached = sum(state.length for state in states)
            activate(runner, states, **options)

        def charged_forward(runner: ModelRunner, batch: Sequence[BatchItem], rows: int | None = None) -> Any:
            self._charge_pass(batch)
            return forward(runner, batch, rows)

        def charged_commit(runner: ModelRunner, state: SequenceState, path: Sequence[int]) -> None:
            extensions = self._costs.extensions
            if extensions and path and self._is_decoding:
                self._charge_call(extensions[narrowest(len(path), extensions)])
            commit(runner, state, path)

        def charged_draft(runner: ModelRunner, state: SequenceState, token: int, parent: Guess | None) -> Guess:
            if self._costs.blocks and parent is None:
                self._charge_call(self._costs.blocks[self._slots])
            return draft(runner, state, token, parent)

        def charged_step(runner: ModelRunner, state: SequenceState, nodes: Sequence[Node]) -> Any:
            steps = self._costs.steps
            if steps:  # a block drafter without a Markov head has none
                self._charge_call(steps[narrowest(len(nodes), (rows for rows, _ in steps)), self._slots])
            return [draft_nodes(runner, state, [node])[0] for node in nodes]

        methods: dict[str, Any] = {
            "activate": watched_activate,
            "forward": charged_forward,
            "commit": charged_commit,
            "draft": charged_draft,
            "draft_nodes": charged_step,
        }
        with mock.patch.multiple(ModelRunner, **methods), mock.patch.object(PassCosts, "prices", self._prices):
            yield

    @property
    def _slots(self) -> int:
        return self._costs.slots(self._cached)

    def _prices(self, cost_class: int) -> Prices:
        costs = self._costs
        widest_step = max(costs.steps, default=(1, 0))[0]
        step = costs.steps.get((widest_step, self._slots), 0)
        root_step = costs.blocks[self._slots] + step if costs.blocks else None
        return Prices(dict(sorted(costs.passes(self._cached).items())), step, root_step=root_step)

    def _charge_pass(self, batch: Sequence[BatchItem]) -> None:
        self._is_decoding = any(item.scored is Scored.ALL for item in batch)
        if self._is_decoding:
            passes = self._costs.passes(self._cached)
            self.counts["passes"] += 1
            self.counts["bytes"] += passes[narrowest(sum(len(item.tree) for item in batch), passes)]

    def _charge_call(self, moved: int) -> None:
        self.counts["steps"] += 1
        self.counts["bytes"] += moved
