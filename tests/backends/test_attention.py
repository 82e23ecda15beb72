"""The C kernel against numpy, in each set of vector instructions that the processor, or an emulator, has."""

import dataclasses

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from litert_executor.backends.cpu.kernel import Mode, Plan, View
from litert_executor.backends.kv_cache import SLAB_BLOCKS, BlockPool, KvCache, KvSpec
from tests.backends.driver import BAD_SHAPE, BEGIN, COMMIT, CREATE, LOAD, OUT_OF_RANGE, RUN, STORE


def slabs_of(cache):
    """The memory of a cache that has its pool to itself, and so fills one slab after another."""
    return [block.slab.memory for block in cache.blocks[::SLAB_BLOCKS]]


@dataclasses.dataclass(frozen=True)
class Case:
    """A tree after some cached tokens. Its layer's cache lies after another, of other sizes."""

    kv_heads: int = 2
    group: int = 2
    size: int = 8
    length: int = 300
    parents: tuple = (-1, 0, 0, 2)
    padding: int = 0
    window: int | None = None
    is_half: bool = True
    rotates: bool = True
    sharpness: float = 1.0
    threads: int = 2

    def __post_init__(self):
        random, rows = np.random.default_rng([self.length, self.size]), len(self.parents) + self.padding
        qkv = random.normal(size=(rows, self.kv_heads * (self.group + 2), self.size)).astype(np.float32)
        qkv[:, : self.heads] *= self.sharpness / self.size**0.5
        angles = random.uniform(0, 7, (rows, self.size))
        cached = random.normal(size=(2, self.length, self.kv_heads, self.size)).astype(self.dtype)
        vars(self).update(qkv=qkv, cos=np.float32(np.cos(angles)), sin=np.float32(np.sin(angles)), cached=cached)

    @property
    def heads(self):
        return self.kv_heads * self.group

    @property
    def dtype(self):
        return np.float16 if self.is_half else np.float32

    def path(self, row):
        return [*self.path(self.parents[row]), row] if row >= 0 else []

    def load(self, driver, instructions, threads=None):
        driver.do(CREATE, [instructions, threads or self.threads, self.is_half, 2], [1, 5, self.kv_heads, self.size])
        self.store(driver)

    def empty_cache(self, slots):
        specs = [KvSpec(*shape, np.dtype(self.dtype)) for shape in ((1, 5), (self.kv_heads, self.size)) for _ in "kv"]
        cache = KvCache(BlockPool(specs))
        cache.reserve(0, slots)
        return cache

    def store(self, driver, sequence=0, cached=None):
        """Gives the driver's sequence these keys and values, and room for the tree."""
        keys, values = self.cached if cached is None else cached
        cache = self.empty_cache(max(len(keys), self.length + len(self.parents)))
        other_layer = np.zeros((len(keys), 1, 5), self.dtype)
        cache.write(0, [other_layer, other_layer, keys, values])
        driver.do(STORE, [sequence, len(cache.blocks)], np.array(slabs_of(cache)))

    def stored(self, driver, length):
        """The keys and values that the driver holds."""
        cache = self.empty_cache(self.length + len(self.parents))
        _, content = driver.do(LOAD, [0], np.array(slabs_of(cache)))
        for slab, numbers in zip(slabs_of(cache), content, strict=True):
            slab[:] = numbers
        return cache.read(length)[2:]

    def begin(self, driver):
        driver.do(BEGIN, [1, self.window or 0], [self.length, len(self.parents)], list(self.parents))

    def operands(self, mode, rows, result=None):
        qkv = self.qkv[rows]
        firsts = (0, self.heads, self.heads + self.kv_heads)
        views = [View(first * self.size, self.size, qkv[0].size) for first in firsts]
        plan = Plan(mode, 1, self.group, len(qkv), self.window is not None, self.rotates, *views)
        result = np.full(result or (len(qkv), self.heads, self.size), np.nan, np.float32)
        return [plan.packed(), [], qkv, qkv, qkv, self.cos[rows], self.sin[rows], result]

    def run(self, driver, mode=Mode.WRITES_ROWS, result=None):
        self.begin(driver)
        return driver.do(RUN, *self.operands(mode, slice(None), result))[-1]

    def new(self):
        """The rows' queries, keys and values."""
        placed, values = np.split(self.qkv, [self.heads + self.kv_heads], axis=1)
        if self.rotates:
            placed = placed * self.cos[:, None] + np.roll(placed, self.size // 2, axis=-1) * self.sin[:, None]
        return placed[:, : self.heads], placed[:, self.heads :].astype(self.dtype), values.astype(self.dtype)

    def expected(self, row, sees_rows=True):
        queries, *new = self.new()
        path = self.path(row)
        begin = 0 if self.window is None else max(self.length + len(path) - 1 - self.window, 0)
        keys, values = (
            np.concatenate([old, rows[path if sees_rows else []]])[begin:].astype(np.float64).repeat(self.group, axis=1)
            for old, rows in zip(self.cached, new, strict=True)
        )
        scores = np.einsum("hc,shc->hs", queries[row], keys)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        return np.einsum("hs,shc->hc", weights / weights.sum(axis=1, keepdims=True), values)


@st.composite
def cases(draw, most_rows=70, **fixed):
    rows, is_chain = draw(st.integers(1, most_rows)), draw(st.booleans())
    parents = [row - 1 if is_chain or not row else draw(st.integers(max(row - 3, 0), row - 1)) for row in range(rows)]
    near_borders = st.builds(int.__add__, st.sampled_from([64, 256, 512]), st.integers(-20, 1))
    drawn = {
        "kv_heads": draw(st.integers(1, 3)),
        "group": draw(st.integers(1, 5)),
        "size": draw(st.sampled_from([2, 12, 24, 64, 80, 130])),
        "length": draw(near_borders | st.integers(0, 600)),
        "padding": draw(st.integers(0, 3)),
        "window": draw(st.none() | st.integers(1, 20) | st.integers(1, 400)),
        "is_half": draw(st.booleans()),
        "rotates": draw(st.booleans()),
        "sharpness": draw(st.sampled_from([0.1, 1, 30])),
        "threads": draw(st.integers(1, 3)),
    }
    return Case(parents=tuple(parents), **drawn | fixed)


@settings(max_examples=40)
@given(case=cases())
@example(case=Case(kv_heads=3, group=4, length=200, parents=tuple(range(-1, 129))))  # tasks of whole bunches
@example(case=Case(length=255, parents=(-1, *[0] * 69), window=1))  # rows far from their positions, over a border
def test_each_row_attends_to_the_cache_and_its_ancestors_with_the_same_bits_in_every_instruction_set(driver, case):
    results = set()
    for instructions in driver.every_set:
        case.load(driver, instructions)
        found = case.run(driver)
        results |= {found.tobytes(), case.run(driver, Mode.READS_ROWS).tobytes()}
    assert len(results) == 1
    count = len(case.parents)
    np.testing.assert_allclose(found[:count], [case.expected(row) for row in range(count)], atol=2e-4)
    assert not found[count:].any()


@settings(max_examples=40)
@given(case=cases(), row=st.integers(0, 69), threads=st.integers(1, 4))
@example(case=Case(kv_heads=3, group=4, length=200, parents=tuple(range(-1, 129))), row=69, threads=1)
def test_a_row_has_the_same_bits_in_a_tree_as_token_by_token_and_leaves_the_same_cache(driver, case, row, threads):
    path = case.path(row % len(case.parents))
    for instructions in driver.every_set[:-1]:
        case.load(driver, instructions)
        in_tree = case.run(driver)[path]
        driver.do(COMMIT, [case.length, len(path)], path)
        kept = case.stored(driver, case.length + len(path))
        for found, old, new in zip(kept, case.cached, case.new()[1:], strict=True):
            np.testing.assert_array_equal(found, np.concatenate([old, new[path]]))

        case.load(driver, instructions, threads)
        for depth, step in enumerate(path):
            driver.do(BEGIN, [1, case.window or 0], [case.length + depth, 1], [-1])
            assert driver.do(RUN, *case.operands(Mode.WRITES_ROWS, [step]))[-1].tobytes() == in_tree[depth].tobytes()


@settings(max_examples=25)
@given(case=cases(most_rows=1, padding=0).filter(lambda case: case.length))
def test_drafters_step_sees_only_the_cache(driver, case):
    scores = np.einsum("hc,shc->hs", case.new()[0][0], case.cached[0].astype(np.float64).repeat(case.group, axis=1))
    for instructions in driver.every_set:
        case.load(driver, instructions)
        case.run(driver)  # leaves a row after the cached slots
        np.testing.assert_allclose(case.run(driver, Mode.READS_CACHE)[0], case.expected(0, sees_rows=False), atol=2e-4)
        found = case.run(driver, Mode.SCORES_CACHE, (case.heads, case.length + 9))
        np.testing.assert_allclose(found, np.pad(scores, ((0, 0), (0, 9)), constant_values=-3e4), atol=2e-4)


@pytest.mark.parametrize("litter", [np.nan, np.inf])
def test_slots_that_no_row_sees_do_not_matter(driver, litter):
    case = Case(window=40)
    case.load(driver, 0)
    clean = case.run(driver)
    littered = np.full((2, 700, case.kv_heads, case.size), litter, case.dtype)
    littered[:, case.length - 40 : case.length] = case.cached[:, -40:]
    case.store(driver, cached=littered)
    assert case.run(driver).tobytes() == clean.tobytes()


@pytest.mark.parametrize("number", [1e6, -66_000, np.nan])
@pytest.mark.parametrize("head", [-3, -1], ids=["key", "value"])
def test_key_or_value_beyond_float16_fails_its_pass_and_no_later_one(driver, head, number):
    sound, spoilt = Case(rotates=False), Case(rotates=False)
    spoilt.qkv[1, head, -1] = number
    for instructions in driver.every_set:
        sound.load(driver, instructions)
        before = sound.run(driver)
        assert driver.ask(RUN, *spoilt.operands(Mode.WRITES_ROWS, slice(None)))[0] == OUT_OF_RANGE
        assert sound.run(driver).tobytes() == before.tobytes()


@pytest.mark.parametrize("slots", [1, 37, 256, 299])
def test_scores_are_those_of_the_latest_slots_that_the_result_holds(driver, slots):
    case = Case(parents=(-1,))
    case.load(driver, 0)
    found = case.run(driver, Mode.SCORES_CACHE, (case.heads, slots))
    keys = case.cached[0, -slots:].astype(np.float64).repeat(case.group, axis=1)
    np.testing.assert_allclose(found, np.einsum("hc,shc->hs", case.new()[0][0], keys), atol=1e-5)


@settings(max_examples=25)
@given(first=cases(most_rows=20, padding=0), data=st.data())
def test_a_tree_has_the_same_bits_in_a_batch_as_alone(driver, first, data):
    in_common = ("kv_heads", "group", "size", "padding", "window", "is_half", "rotates")
    others = st.lists(cases(most_rows=20, **{name: getattr(first, name) for name in in_common}), min_size=1, max_size=7)
    batch = [first, *data.draw(others)]
    for instructions in driver.every_set[:-1]:
        alone = []
        for case in batch:
            case.load(driver, instructions)
            alone.append(case.run(driver))

        for sequence, case in enumerate(batch):
            case.store(driver, sequence)
        sizes = [size for case in batch for size in (case.length, len(case.parents))]
        driver.do(BEGIN, [len(batch), first.window or 0], sizes, [row for case in batch for row in case.parents])
        each = [case.operands(Mode.WRITES_ROWS, slice(None)) for case in batch]
        plan = each[0][0]
        plan[3] = sum(sizes[1::2])  # its rows
        tensors = [np.concatenate(parts) for parts in list(zip(*each, strict=True))[2:]]
        assert driver.do(RUN, plan, [], *tensors)[-1].tobytes() == np.concatenate(alone).tobytes()


@given(
    field=st.integers(0, 14), value=st.integers(-2, 9) | st.integers(-(2**31), 2**31 - 1), mode=st.sampled_from(Mode)
)
def test_no_plan_makes_it_touch_memory_outside_its_tensors(driver, field, value, mode):
    case = Case(length=20)
    case.load(driver, 0)
    case.begin(driver)
    operands = case.operands(mode, slice(None))
    operands[0][field] = value
    is_refused = driver.ask(RUN, *operands)[0] == BAD_SHAPE
    if field < 4 and not 0 <= value < 5:  # the mode, the cache, the group and the rows
        assert is_refused


@pytest.mark.parametrize("operand", [0, 2, 3, 4, 5, 6, 7])
def test_operand_that_is_too_short_is_refused(driver, operand):
    case = Case()
    case.load(driver, 0)
    case.run(driver)
    operands = case.operands(Mode.WRITES_ROWS, slice(None))
    operands[operand] = operands[operand][:-1]
    assert driver.ask(RUN, *operands)[0] == BAD_SHAPE


@pytest.mark.parametrize(
    ("command", "blocks"),
    [
        (BEGIN, ([1, 0], [320, 1], [-1])),  # beyond its five blocks
        (BEGIN, ([1, 0], [-1, 1], [-1])),
        (BEGIN, ([1, 0], [0, 0], [])),
        (BEGIN, ([0, 0], [], [])),
        (BEGIN, ([1, 0], [0, 2], [-1, 1])),
        (BEGIN, ([1, 0], [0, 2], [-1, -1])),
        (BEGIN, ([2, 0], [0, 1, 0, 1], [-1, -1])),  # the second has no block
        (BEGIN, ([1, 0], [0, 2049], list(range(-1, 2048)))),
        (COMMIT, ([0, 2], [1, 1])),
        (COMMIT, ([0, 1], [-1])),
        (COMMIT, ([319, 2], [0, 1])),
    ],
)
def test_pass_that_cannot_be_is_refused(driver, command, blocks):
    Case().load(driver, 0)
    assert driver.ask(command, *blocks)[0] == BAD_SHAPE
