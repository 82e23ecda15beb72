"""Continuous batching: decides which requests run, and shares out the rows of each pass among them."""

import itertools
import time
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from litert_executor.engine.prefix_cache import Footprint, Prefix, PrefixCache
from litert_executor.engine.request import Request
from litert_executor.executor.batch import BatchItem, Scored, common_prefix_length
from litert_executor.executor.executor import Executor
from litert_executor.executor.model_runner import narrowest
from litert_executor.executor.tree import DraftTree, prune
from litert_executor.speculation.widths import PassCosts, fixed_prices, share_of, share_rows

_TURN_SECONDS = 1.0  # how long requests run before they give way to an interactive one that cannot join them
_RESERVED_TOKENS = 16  # tokens that each running request has room for. In a shared pass, no tree has more rows.
_ADMISSION_HEADROOM = 32  # more tokens that all must have room for before one joins, so that it is not soon preempted


class Batch(NamedTuple):
    requests: list[Request]
    items: list[BatchItem]  # one for each request
    width: int  # the rows of the pass, with its padding
    cost_class: int = 0  # the bucket of cache lengths under which the pass is timed


_EMPTY = Batch([], [], 0)


class Scheduler:
    """Admits requests in order of arrival, as many as there are rows and memory for.

    A request that no longer fits is preempted: it waits, and its state may be evicted like any other.
    """

    def __init__(self, executor: Executor, cache: PrefixCache, costs: PassCosts) -> None:
        self._executor = executor
        self._cache = cache
        self._costs = costs
        self._positions = itertools.count(1)
        self._running: weakref.WeakSet[Request] = weakref.WeakSet()  # in the last step
        self._turn_start = 0.0

    @property
    def max_running(self) -> int:
        """Each running request needs a row in every pass."""
        return self._executor.widths[-1] if self._executor.backend.takes_batches else 1

    def enqueue(self, request: Request) -> None:
        """Puts a request at the end of the queue. Any thread may call it."""
        request.queue_position = next(self._positions)

    def schedule(self, requests: Sequence[Request]) -> Batch:
        """The next pass. It is empty if no request is left."""
        running = list(requests) if self._can_skip_admission(requests) else self._admit(requests)
        if not running:
            return _EMPTY
        self._activate(running)
        with_app_drafters = [one for one in running if one.speculator.runs_app_code and not one.has_proposal]
        batch = self._batch_of(running)
        if any(request.has_proposal or request.is_finished for request in with_app_drafters):
            # An app's drafter may have used the model, and evicted any sequence. Proposals are kept, so this ends.
            return self.schedule(requests)
        if any(request.sequence.is_cancelled() for request in batch.requests):
            return _EMPTY  # no pass begins after a cancel, even one that came during the drafting
        return batch

    def _can_skip_admission(self, requests: Sequence[Request]) -> bool:
        """Whether one request runs alone, as in the last step. That is the usual case, and needs no admission."""
        if len(requests) != 1 or len(self._running) != 1:
            return False
        request = requests[0]
        is_over = request.is_finished or request.sequence.is_cancelled()
        return request in self._running and not is_over and self._cache.is_latest(request)

    def _admit(self, requests: Sequence[Request]) -> list[Request]:
        """Chooses the requests that run, and gives each a state."""
        for request in requests:
            if request.sequence.is_cancelled() and request.start():
                with request.catching_errors():
                    request.finish_if_over()
        queue = sorted((one for one in requests if not one.is_finished), key=lambda one: one.queue_position)

        running: list[Request] = []
        prefixes: list[Prefix] = []
        left_out: list[Request] = []
        for index, request in enumerate(queue):
            prefix = self._cache.find(request)
            if self._must_wait(request, prefix, running, queue):
                continue
            if running and not self._can_join([*running, request], [*prefixes, prefix]):
                left_out = queue[index:]
                break
            if request.start():
                self._cache.attach(request, prefix)
                running.append(request)
                prefixes.append(Prefix(request.state, request.state.length))
        if running:
            self._cache.make_room(running, self._footprint(running, prefixes, _RESERVED_TOKENS))
            self._take_turns(running, left_out)
        for request in running:
            if request not in self._running:
                request.meter.restart()  # its time in the queue is no part of any stage
        self._running = weakref.WeakSet(running)
        return running

    def _runs_alone(self, request: Request) -> bool:
        """A `width` holds for a whole pass, and plain quantized graphs round a row by what else is in its pass."""
        rounds_by_batch = request.is_repeatable and not self._executor.backend.is_batch_invariant
        return request.width is not None or rounds_by_batch or request.is_quarantined

    def _must_wait(self, request: Request, prefix: Prefix, running: list[Request], queue: list[Request]) -> bool:
        """Whether another request is using its session or its drafter, or is about to prefill a part of its prompt."""
        if any(other.session is request.session for other in running):
            return True
        if request.was_admitted:
            return False
        drafter = request.speculator.app_drafter
        drafters_in_use = [other.speculator.app_drafter for other in queue if other.was_admitted]
        if drafter is not None and any(drafter is other for other in drafters_in_use):
            return True
        for other in running:
            if other.num_tokens_to_prefill and not self._runs_alone(other):
                allowed = min(request.num_tokens_to_cache - 1, request.session.reuse_limit(other.session))
                common = common_prefix_length(other.sequence.tokens, request.sequence.tokens[:allowed])
                if common > max(prefix.length, other.state.length):
                    return True
        return False

    def _can_join(self, requests: list[Request], prefixes: list[Prefix]) -> bool:
        """Whether the last of these requests can run beside the others."""
        if len(requests) > self.max_running or self._runs_alone(requests[0]) or self._runs_alone(requests[-1]):
            return False
        headroom = 0 if requests[-1] in self._running else _ADMISSION_HEADROOM
        footprint = self._footprint(requests, prefixes, _RESERVED_TOKENS + headroom)
        backend = self._executor.backend
        has_slots = not backend.has_fixed_slots or footprint.tokens <= backend.cache_sizes[-1]
        lengths = [_planned_length(request, _RESERVED_TOKENS + headroom) for request in requests]
        has_window_slots = self._executor.runner.holds_windows(lengths)
        return has_slots and has_window_slots and footprint.counted_bytes <= self._cache.limit

    def _footprint(self, requests: Sequence[Request], prefixes: Sequence[Prefix], reserved: int) -> Footprint:
        footprint = Footprint(self._executor.runner)
        for request, prefix in zip(requests, prefixes, strict=True):
            footprint.add(prefix, _planned_length(request, reserved))
        return footprint

    def _activate(self, running: list[Request]) -> None:
        for request in running:
            request.meter.shares_passes = len(running) > 1
        is_repeatable = len(running) == 1 and running[0].is_repeatable
        self._executor.runner.activate([request.state for request in running], is_repeatable=is_repeatable)

    def _take_turns(self, running: list[Request], left_out: list[Request]) -> None:
        """Sends the running requests to the end of the queue, once an interactive one has waited long enough."""
        if not any(request.is_interactive for request in left_out):
            self._turn_start = time.monotonic()
        elif time.monotonic() - self._turn_start >= _TURN_SECONDS:
            self._turn_start = time.monotonic()
            if self._cache.can_keep_unfinished():  # or they would undo each other's prefills for ever
                for request in running:
                    self.enqueue(request)
            if not all(request.is_interactive for request in running):  # the rest of a batch gives way too
                for request in left_out:
                    if not request.is_interactive:
                        self.enqueue(request)

    def _batch_of(self, running: list[Request]) -> Batch:
        """Prompts go through the wide prefill signatures, unless that would make an interactive answer pause."""
        for request in running:
            rows = request.rows_of_next_image
            if rows:
                return Batch([request], [request.prefill_item(rows)], narrowest(rows, self._executor.prefill_lengths))
        if len(running) == 1:
            return self._prefill_batch(running) if running[0].num_tokens_to_prefill else self._lone_batch(running[0])
        prefilling = [request for request in running if request.num_tokens_to_prefill]
        decoding = [request for request in running if not request.num_tokens_to_prefill]
        widest = self._executor.widths[-1]
        has_long_prompts = sum(request.num_tokens_to_prefill for request in prefilling) > widest
        if has_long_prompts and not any(request.is_interactive for request in decoding):
            return self._prefill_batch(prefilling)
        return self._mixed_batch(decoding, prefilling)

    def _prefill_batch(self, prefilling: list[Request]) -> Batch:
        """A pass of a prefill signature, which scores one row at most. Other prompts stop short of their last token."""
        runner = self._executor.runner
        unscored_rows = sum(request.num_tokens_to_prefill - 1 for request in prefilling)
        scored_rows = 1 if runner.prefill_gives_logits or not unscored_rows else 0
        rows = runner.chunk_length(prefilling[0].state, unscored_rows + scored_rows)
        chunks = _share_prefill(prefilling, rows, max_scored=scored_rows)
        return Batch(list(chunks), list(chunks.values()), rows)

    def _lone_batch(self, request: Request) -> Batch:
        """One request's tree, in the size of pass that pays best."""
        runner = self._executor.runner
        cost_class = runner.backend.cost_class(request.state.length)
        is_priced = request.speculator.drafts and not request.width
        prices = self._costs.prices(cost_class) if is_priced else fixed_prices(request.width or 1)
        max_depth = runner.max_depth(request.state)
        with request.catching_errors():
            tree = request.propose(prices, max_depth)
            if len(tree) > 1:
                (rows,) = share_rows([tree], prices.passes, least_drafts=int(request.speculator.must_draft))
                tree = prune(tree, rows=rows, depth=max_depth)
            width = request.width or narrowest(len(tree), runner.widths)
            return Batch([request], [BatchItem(request.state, tree)], width, cost_class)
        return _EMPTY

    def _mixed_batch(self, decoding: list[Request], prefilling: list[Request]) -> Batch:
        """A pass of a verify signature. Each root gets a row, then prompts, which are sure work, and then drafts."""
        widths = self._executor.widths
        chunks = _share_prefill(prefilling, widths[-1] - len(decoding), max_scored=len(prefilling))
        prefill_rows = sum(len(item.tree) for item in chunks.values())
        cost_class = self._executor.backend.cost_class(sum(one.state.length for one in (*decoding, *chunks)))
        trees = self._draft_trees(decoding, prefill_rows, cost_class)
        items = {request: BatchItem(request.state, tree) for request, tree in trees.items()} | chunks
        if not items:
            return _EMPTY
        rows = sum(len(item.tree) for item in items.values())
        return Batch(list(items), list(items.values()), narrowest(rows, widths), cost_class)

    def _draft_trees(self, decoding: list[Request], prefill_rows: int, cost_class: int) -> dict[Request, DraftTree]:
        """Each request's tree, pruned to its share of the rows."""
        if not decoding:
            return {}
        costs = self._costs.prices_by_row(cost_class)
        prices = share_of(costs, len(decoding), prefill_rows)
        trees = {}
        # An app's drafters go last: the MTP head needs the sequences as they were activated.
        for request in sorted(decoding, key=lambda request: request.speculator.runs_app_code):
            with request.catching_errors():
                max_depth = self._executor.runner.max_depth(request.state)
                tree = request.propose(prices, max_depth)
                room = _planned_length(request, _RESERVED_TOKENS) - request.num_tokens_to_cache
                trees[request] = prune(tree, rows=room, depth=max_depth)
        counts = share_rows(list(trees.values()), costs.passes, other_rows=prefill_rows)
        return {
            request: prune(tree, rows=count, depth=count)
            for (request, tree), count in zip(trees.items(), counts, strict=True)
        }


def _planned_length(request: Request, reserved: int) -> int:
    """The request's cache length after `reserved` more tokens, capped at its limit."""
    sequence = request.sequence
    return min(request.num_tokens_to_cache + reserved, len(sequence.tokens) + sequence.room - 1)


def _share_prefill(requests: Sequence[Request], rows: int, *, max_scored: int) -> dict[Request, BatchItem]:
    """Shares rows evenly among prompts, so that a short one is not held up. At most `max_scored` reach their end."""
    chunks = {}
    for index, request in enumerate(sorted(requests, key=lambda request: request.num_tokens_to_prefill)):
        share = -(-rows // (len(requests) - index))
        count = min(request.num_tokens_to_prefill if max_scored else request.num_tokens_to_prefill - 1, share)
        if count:
            chunks[request] = request.prefill_item(count)
            rows -= len(chunks[request].tree)
            if chunks[request].scored is Scored.LAST:
                max_scored -= 1
    return chunks
