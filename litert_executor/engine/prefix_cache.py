"""Finds the cached tokens that a request can reuse, and keeps all sequences' states within a memory limit."""

import collections
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from litert_executor.backends.kv_cache import BLOCK_TOKENS, Block, Part, blocks_for
from litert_executor.backends.recurrent import BRANCHES, MAX_CHECKPOINTS
from litert_executor.engine.request import Request
from litert_executor.engine.session import Session
from litert_executor.executor.batch import SequenceState, common_prefix_length
from litert_executor.executor.executor import Executor
from litert_executor.executor.model_runner import ModelRunner
from litert_executor.images.tokens import end_of_images

DEFAULT_MEGABYTES = 512


class Prefix(NamedTuple):
    """The first `length` tokens of a state, which a request may start from."""

    state: SequenceState | None
    length: int
    common: int = 0  # the tokens that the two have in common. A hybrid may have no checkpoint there.

    @property
    def full_blocks(self) -> list[Block]:
        """The blocks that the request would never write, and so would share."""
        return self.state.kv_cache.blocks[: self.length // BLOCK_TOKENS] if self.state else []


class Footprint:
    """The room that a set of running sequences takes, with shared blocks counted once."""

    def __init__(self, runner: ModelRunner) -> None:
        layout = runner.backend.state_layout
        self._block_bytes = runner.block_bytes
        self.snapshot_bytes = layout.snapshot_bytes if layout else 0
        self.tokens = 0
        self.kept_blocks: set[Block] = set()  # that they hold now and will not replace
        self.lengths: list[int] = []  # that each is planned to reach
        self._blocks = 0

    @property
    def counted_bytes(self) -> int:
        """What counts towards the limit, without checkpoints. The longest sequence is free, so that any one can run."""
        blocks = self._blocks - blocks_for(max(self.lengths))
        return blocks * self._block_bytes + (len(self.lengths) - 1) * self.snapshot_bytes

    def add(self, prefix: Prefix, planned_length: int) -> None:
        """Adds a sequence that will grow from a prefix to the planned length."""
        full_blocks = prefix.full_blocks
        shared = len(self.kept_blocks.intersection(full_blocks))
        self.kept_blocks.update(full_blocks)
        if prefix.state and prefix.state.draft_cache:
            self.kept_blocks.update(prefix.state.draft_cache.blocks[: len(full_blocks)])
        self.tokens += planned_length - shared * BLOCK_TOKENS
        self._blocks += blocks_for(planned_length) - shared
        self.lengths.append(planned_length)


class PrefixCache:
    """Knows the state of every session. Use it only under the engine's lock.

    The executor's own state is the longest one that is running, or that ran last. All others together stay within
    `limit` bytes. The least recently used lose their last blocks first, and those of unfinished requests go last.
    A hybrid's checkpoints all count. Those of the running sequences get up to half of the room that is left.
    Idle sequences are thinned to their `BRANCHES` best checkpoints before any of them loses a token.

    Tokens beyond a session's `reuse_limit` are never compared, so that response times cannot reveal another's text.
    """

    def __init__(self, executor: Executor, limit: int) -> None:
        self._executor = executor
        self.limit = limit
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._clock = itertools.count(1)

    @property
    def size(self) -> int:
        """The bytes that count towards the limit."""
        return _bytes(_parts(self._states().values()) - _essential_parts(self._executor.state))

    def find(self, request: Request) -> Prefix:
        """The longest prefix of a request's tokens that it may reuse: its session's own, unless another is longer."""
        own = _own_state(request)
        if own and self._is_unchanged(request, own):
            return Prefix(own, own.length, own.length)
        sources: dict[SequenceState, Session | None] = {self._executor.state: None}
        sources |= {state: session for session, state in self._states().items()}
        best = self._reusable(request, own, request.session) if own else Prefix(None, 0)
        common = best.common
        for state, session in sources.items():
            prefix = self._reusable(request, state, session)
            common = max(common, prefix.common)
            if prefix.length > best.length:
                best = prefix
        return best._replace(common=common)

    def is_latest(self, request: Request) -> bool:
        """Whether the request's state is the executor's, and as its last pass left it."""
        return _own_state(request) is self._executor.state and self._is_unchanged(request, self._executor.state)

    def attach(self, request: Request, prefix: Prefix) -> None:
        """Gives a request a state that holds the prefix, and nothing more."""
        session = request.session
        runner = self._executor.runner
        if prefix.state is None:
            state = runner.new_state()
        elif prefix.state is _own_state(request):
            state = prefix.state
            if prefix.length < state.length:
                state.truncate(prefix.length)
        else:
            state = prefix.state.fork(prefix.length)
        state.has_long_rope = runner.needs_long_rope(len(request.sequence.tokens))

        if request.num_computed_tokens is None:  # its first admission
            request.meter.reused_tokens = state.length
        elif state.length < request.num_computed_tokens:
            request.was_evicted = True
        if state.recurrent and state is not request.state:
            # The next question about an image will share it.
            shared = max(prefix.common, end_of_images(request.sequence.tokens))
            state.recurrent.expect_prompt(request.prompt_length, shared)
        request.state = state
        request.num_computed_tokens = state.length
        session.is_busy = True
        self._keep(session, state)

    def make_room(self, running: Sequence[Request], footprint: Footprint) -> None:
        """Evicts as much of the other sessions' states as the running requests need.

        The longest running state becomes the executor's, which exempts it from the limit.
        """
        self._executor.state = running[footprint.lengths.index(max(footprint.lengths))].state
        states = {request.state for request in running}
        room = self.limit - footprint.counted_bytes
        if footprint.snapshot_bytes:
            spare = max(room - self._unfinished_bytes(beside=states), 0)
            checkpoints = _share_checkpoints(running, spare // (2 * footprint.snapshot_bytes))
            room -= checkpoints * footprint.snapshot_bytes
        self._evict(room, set(footprint.kept_blocks), states)

    def can_keep_unfinished(self) -> bool:
        """Whether all unfinished requests can keep their tokens while something else runs."""
        return self._unfinished_bytes(beside=set()) <= self.limit

    def fork(self, session: Session, tokens: list[int] | None = None) -> SequenceState | None:
        """A copy of a session's state, as far as it holds these `tokens`. It shares the session's blocks."""
        state = session.state
        if state is None:
            return None
        return state.fork(state.length if tokens is None else common_prefix_length(state.tokens, tokens))

    def adopt(self, state: SequenceState | None) -> Session:
        """A new session with this state, as far as the limit lets."""
        session = Session()
        if state:
            self._keep(session, state)
            latest = self._executor.state
            own_parts = _parts([latest])
            self._evict(self.limit - _bytes(own_parts - _essential_parts(latest)), own_parts, {latest})
        return session

    def clear(self) -> None:
        for session, state in self._states().items():
            state.truncate(0)  # a waiting stream refers to it too
            session.state = None

    def _states(self) -> dict[Session, SequenceState]:
        states = {session: session.state for session in self._sessions}  # read once: any thread may close a session
        return {session: state for session, state in states.items() if state}

    def _unfinished_bytes(self, beside: set[SequenceState]) -> int:
        """What the other unfinished requests need in order to go on."""
        states = {state for session, state in self._states().items() if session.is_busy} - beside
        return _bytes({part for state in states for part in _essential_parts(state)})

    def _keep(self, session: Session, state: SequenceState) -> None:
        self._sessions.add(session)
        session.last_used = next(self._clock)
        if session.is_open:
            session.state = state

    def _is_unchanged(self, request: Request, state: SequenceState) -> bool:
        """Whether a state is as the request's last pass left it. An eviction or the app may have changed it."""
        tokens = request.sequence.tokens
        can_draft = request.has_first_token and state.hidden_state is not None
        return (
            state is request.state
            and state.length == request.num_computed_tokens == state.restorable(state.length)
            and (state.length < request.num_tokens_to_cache or can_draft)
            and state.has_long_rope == self._executor.runner.needs_long_rope(len(tokens))
            and state.tokens == tokens[: state.length]
        )

    def _reusable(self, request: Request, state: SequenceState, owner: Session | None) -> Prefix:
        runner = self._executor.runner
        tokens = request.sequence.tokens
        if state.has_long_rope != runner.needs_long_rope(len(tokens)):
            return Prefix(None, 0)
        # The last token is run again, since a draw needs its logits and a draft needs its hidden state.
        allowed = min(request.num_tokens_to_cache - 1, request.session.reuse_limit(owner))
        common = common_prefix_length(state.tokens, tokens[:allowed])
        if request.is_repeatable and not runner.backend.is_batch_invariant:
            # Passes of different shapes round differently. A fresh prefill would run these in the very same passes.
            chunk = runner.prefill_lengths[-1]
            length = state.restorable(min(common, state.repeatable_length), step=chunk)
            return Prefix(state, length, common - common % chunk)
        return Prefix(state, state.restorable(common), common)

    def _evict(self, room: int, uncounted: set[Part], in_use: set[SequenceState]) -> None:
        """Cuts states that are not `in_use` until they hold at most `room` bytes, beside the `uncounted` parts."""
        idle = [(session, state) for session, state in self._states().items() if state not in in_use]
        idle.sort(key=lambda pair: pair[0].last_used)
        finished = [state for session, state in idle if not session.is_busy]
        unfinished = [state for session, state in idle if session.is_busy]

        eviction = _Eviction(finished + unfinished, room, uncounted)
        eviction.thin(finished + unfinished, checkpoints=BRANCHES)
        eviction.cut(finished)
        eviction.thin(unfinished, checkpoints=0)
        eviction.cut(unfinished)
        self._sessions -= {session for session, state in idle if not (state.length or session.is_busy)}


class _Eviction:
    """Frees memory of the given states in their order, and stops once they fit the room."""

    def __init__(self, states: Sequence[SequenceState], room: int, uncounted: set[Part]) -> None:
        self._holders = collections.Counter(part for state in states for _, part in state.parts())
        self._uncounted = uncounted
        self._excess = _bytes(self._holders.keys() - uncounted) - room

    def thin(self, states: Sequence[SequenceState], checkpoints: int) -> None:
        """Leaves each of a hybrid's states so many checkpoints, and all of its tokens."""
        for state in states:
            if self._excess > 0 and state.recurrent:
                for snapshot in state.recurrent.thin(checkpoints):
                    self._release(snapshot)

    def cut(self, states: Sequence[SequenceState]) -> None:
        """Takes tokens off the end of each state."""
        for state in states:
            if self._excess <= 0:
                return
            parts = [(cut_at, part) for cut_at, part in state.parts() if part not in self._uncounted]
            parts.sort(key=lambda pair: pair[0])
            length = state.length
            while self._excess > 0 and parts:
                cut_at, part = parts.pop()
                length = min(length, cut_at)
                self._release(part)
            state.truncate(length)

    def _release(self, part: Part) -> None:
        self._holders[part] -= 1
        if not self._holders[part] and part not in self._uncounted:
            self._excess -= part.nbytes


def _share_checkpoints(running: Sequence[Request], total: int) -> int:
    """Shares out up to so many checkpoints among a hybrid's running requests, and returns how many it gave.

    Where there are few, the latest requests get theirs first, so that the next request finds a common prefix.
    """
    share = min(max(total // len(running), BRANCHES), MAX_CHECKPOINTS)
    left = total
    for recurrent in filter(None, (request.state.recurrent for request in reversed(running))):
        recurrent.limit_checkpoints(min(share, left))
        left -= min(share, left)
    return total - left


def _parts(states: Iterable[SequenceState]) -> set[Part]:
    return {part for state in states for _, part in state.parts()}


def _essential_parts(state: SequenceState) -> set[Part]:
    """What a state holds beside its checkpoints."""
    draft_blocks = state.draft_cache.blocks if state.draft_cache else []
    return {*state.kv_cache.blocks, *draft_blocks, *([state.recurrent.present] if state.recurrent else [])}


def _bytes(parts: Iterable[Part]) -> int:
    return sum(part.nbytes for part in parts)


def _own_state(request: Request) -> SequenceState | None:
    """Its session's state. If another thread closes the session, a request that has begun keeps what it has."""
    if request.session.is_open or not request.was_admitted:
        return request.session.state
    return request.state
