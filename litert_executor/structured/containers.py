"""The shapes of arrays and objects, and the state of one that is being written.

A shape allows a member only if the whole container can still be finished after it. Two names recur:

- `members` are the members that have been written so far.
- `rivals` are the excluded values that agree with those members, and that the container must therefore still avoid.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from litert_executor.structured.nodes import NOTHING, Container, Key, Node, Value
from litert_executor.structured.strings import Remainder, Strings

Members = Mapping[Key, Value]
_STRING = Node({"type": {"string"}})


class Shape(Protocol):
    """A set of values of one type."""

    def contains(self, value: Value) -> bool: ...

    def has_value(self, excluded: Collection[Value]) -> bool:
        """Whether it has a value that is not among `excluded`."""


class Goal(NamedTuple):
    """What a value may become: any value of `shape` that is not `excluded`.

    A value is excluded if it would repeat a key, or an item under `uniqueItems`. Until it ends, a value may fit several
    shapes of its schema, so it has a list of goals.
    """

    shape: Any
    excluded: frozenset[Value] = frozenset()

    def is_met_by(self, value: Value) -> bool:
        return value not in self.excluded and self.shape.contains(value)


class ShapeSource(Protocol):
    """The part of `Shapes` that a container needs, for the shapes of its members."""

    def possible(self, nodes: Iterable[Node]) -> Sequence[Shape]: ...


class Containers:
    """A set of arrays, or of objects."""

    is_array: bool
    is_unique = False
    required: Collection[str] = ()

    def __init__(self, nodes: Sequence[Node], shapes: ShapeSource, fewest: str, most: str) -> None:
        """Its values fit all the `nodes`. `fewest` and `most` are the keywords for their sizes."""
        self._nodes = nodes
        self._shapes = shapes
        self._fewest = max((node.get(fewest, 0) for node in nodes), default=0)
        self._most = min((node.get(most, math.inf) for node in nodes), default=math.inf)

    def member_nodes(self, key: Key) -> list[Node]:
        """The schemas that a member must fit."""
        raise NotImplementedError

    def needs(self) -> Iterator[list[Node]]:
        """The schemas of the members that it must have. The set is empty unless a value fits each list."""
        raise NotImplementedError

    def parts(self) -> Iterator[list[Node]]:
        """The schemas of the members that it may have, as far as those can be listed."""
        raise NotImplementedError

    def contains(self, value: Value) -> bool:
        if not (isinstance(value, Container) and value.is_array == self.is_array):
            return False
        members = dict(value.members)
        if self.is_unique and len(set(members.values())) < len(members):
            return False
        if len(members) > self._most or not self.may_close(members, ()):
            return False
        return all(any(shape.contains(member) for shape in self._member_shapes(key)) for key, member in members.items())

    def has_value(self, excluded: Collection[Value]) -> bool:
        return self._can_finish({}, self.rivals_among(excluded))

    def rivals_among(self, excluded: Collection[Value]) -> list[Members]:
        return [
            dict(value.members)
            for value in excluded
            if isinstance(value, Container) and value.is_array == self.is_array
        ]

    def may_close(self, members: Members, rivals: Sequence[Members]) -> bool:
        """Whether the container may end after these members."""
        is_repeat = any(len(rival) == len(members) for rival in rivals)
        return len(members) >= self._fewest and all(key in members for key in self.required) and not is_repeat

    def member_goals(self, members: Members, key: Key, rivals: Sequence[Members]) -> list[Goal]:
        """What the next member may be."""
        excluded = set(members.values() if self.is_unique else ())
        by_value: dict[Value, list[Members]] = {}
        for rival in rivals:
            if key in rival:
                by_value.setdefault(rival[key], []).append(rival)
        excluded |= {value for value, same in by_value.items() if not self._can_finish({**members, key: value}, same)}
        return self._goals(members, key, frozenset(excluded))

    def _goals(self, members: Members, key: Key, excluded: frozenset[Value]) -> list[Goal]:
        if not self._has_room(members, key):
            return []
        return [Goal(shape, excluded) for shape in self._member_shapes(key) if shape.has_value(excluded)]

    def _has_room(self, members: Members, key: Key) -> bool:
        return len(members) < self._most

    def _member_shapes(self, key: Key) -> Sequence[Shape]:
        return self._shapes.possible(self.member_nodes(key))

    def _can_finish(self, members: Members, rivals: Sequence[Members]) -> bool:
        return not rivals or self.may_close(members, rivals) or self._can_grow(members, rivals)

    def _can_grow(self, members: Members, rivals: Sequence[Members]) -> bool:
        """Whether one more member can be added, after which the container can be finished."""
        raise NotImplementedError

    def _can_add(self, members: Members, key: Key, rivals: Sequence[Members]) -> bool:
        """Whether `member_goals` has any goal. A value that no rival has decides that with no look further ahead."""
        seen = {rival[key] for rival in rivals if key in rival} | set(members.values() if self.is_unique else ())
        return bool(self._goals(members, key, frozenset(seen)) or self.member_goals(members, key, rivals))


class Arrays(Containers):
    is_array = True

    def __init__(self, nodes: Sequence[Node], shapes: ShapeSource) -> None:
        super().__init__(nodes, shapes, "minItems", "maxItems")
        self.is_unique = any(node.get("uniqueItems") for node in nodes)
        self._prefix_length = max((len(node.get("prefixItems", ())) for node in nodes), default=0)

    def member_nodes(self, key: Key) -> list[Node]:
        assert isinstance(key, int)
        found = []
        for node in self._nodes:
            prefix = node.get("prefixItems", ())
            found.append(prefix[key] if key < len(prefix) else node.get("items"))
        return list(filter(None, found))

    def needs(self) -> Iterator[list[Node]]:
        if self._fewest > self._most:
            yield [NOTHING]
        yield from map(self.member_nodes, range(min(self._fewest, self._prefix_length + 1)))

    def parts(self) -> Iterator[list[Node]]:
        return map(self.member_nodes, range(self._prefix_length + 1))

    def _can_grow(self, members: Members, rivals: Sequence[Members]) -> bool:
        return self._can_add(members, len(members), rivals)


class Objects(Containers):
    is_array = False

    def __init__(self, nodes: Sequence[Node], shapes: ShapeSource) -> None:
        super().__init__(nodes, shapes, "minProperties", "maxProperties")
        self.required = dict.fromkeys(name for node in nodes for name in node.get("required", ()))
        self._name_nodes = [node["propertyNames"] for node in nodes if node.get("propertyNames")]
        key_shapes = self._key_shapes(self._name_nodes)
        self._has_listed_keys_only = all(shape.constants is not None for shape in key_shapes)
        listed = [name for node in nodes for name in node.get("properties", ())]
        listed += [*self.required, *(name for shape in key_shapes for name in shape.constants or ())]
        self.names = sorted(dict.fromkeys(listed), key=lambda name: name not in self.required)

    def member_nodes(self, key: Key) -> list[Node]:
        assert isinstance(key, str)
        if self._name_nodes and not any(shape.contains(key) for shape in self._key_shapes(self._name_nodes)):
            return [NOTHING]
        found = []
        for node in self._nodes:
            own = [value for names, value in node.get("patternProperties", ()) if self._fits(key, names)]
            if key in node.get("properties", ()):
                own.append(node["properties"][key])
            found += own or [node.get("additionalProperties")]
        return list(filter(None, found))

    def needs(self) -> Iterator[list[Node]]:
        if max(self._fewest, len(self.required)) > self._most:
            yield [NOTHING]
        if self._fewest > len(self.required) and self._fewest > self._most_keys():
            yield [NOTHING]
        yield from map(self.member_nodes, self.required)

    def parts(self) -> Iterator[list[Node]]:
        yield from map(self.member_nodes, self.names)
        yield list(filter(None, (node.get("additionalProperties") for node in self._nodes)))
        yield from ([value] for node in self._nodes for _, value in node.get("patternProperties", ()))

    def key_goals(self, members: Members, rivals: Sequence[Members]) -> list[Goal]:
        """What the next key may be. Keys come in any order, and none twice."""
        missing = [key for key in self.required if key not in members]
        rival_keys = {key for rival in rivals for key in rival} - members.keys()
        blocked = frozenset([*members, *(key for key in rival_keys if not self._can_add(members, key, rivals))])
        if len(members) + len(missing) >= self._most:
            goals = [Goal(Strings(missing), blocked)]
        else:
            goals = [Goal(self._listed_keys, blocked)]
            goals += [Goal(shape, blocked | self._forbidden_names) for shape in self._other_keys]
        return [goal for goal in goals if goal.shape.has_value(goal.excluded)]

    def _has_room(self, members: Members, key: Key) -> bool:
        if key in members:
            return False
        if key in self.required or self._most == math.inf:
            return True
        return len({*members, *self.required}) < self._most

    def _can_grow(self, members: Members, rivals: Sequence[Members]) -> bool:
        for key in self.required:
            if key not in members:  # every way to finish has this key, so it may as well come next
                return self._can_add(members, key, rivals)
        return bool(self.key_goals(members, rivals))

    def _key_shapes(self, nodes: Sequence[Node]) -> list[Strings]:
        return [shape for shape in self._shapes.possible([_STRING, *nodes]) if isinstance(shape, Strings)]

    def _fits(self, key: str, names: Node) -> bool:
        return any(shape.contains(key) for shape in self._shapes.possible([names]))

    def _most_keys(self) -> float:
        """How many different keys an object can have."""
        closed = [node for node in self._nodes if node.get("additionalProperties") is NOTHING]
        if not self._has_listed_keys_only and all(node.get("patternProperties") for node in closed):
            return math.inf
        return sum(NOTHING not in self.member_nodes(name) for name in self.names)

    @functools.cached_property
    def _forbidden_names(self) -> frozenset[str]:
        return frozenset(name for name in self.names if not self._member_shapes(name))

    @functools.cached_property
    def _listed_keys(self) -> Strings:
        return Strings(set(self.names) - self._forbidden_names)

    @functools.cached_property
    def _other_keys(self) -> list[Strings | Remainder]:
        """The shapes of the keys that no node lists.

        Where a node allows no additional properties, such a key must match one of its `patternProperties`.
        """
        conditions = list(self._name_nodes)
        for node in self._nodes:
            others = node.get("additionalProperties")
            if others and not self._shapes.possible([others]):
                patterns = [
                    names for names, value in node.get("patternProperties", ()) if self._shapes.possible([value])
                ]
                conditions.append(Node({"anyOf": patterns}))
        pairs = [pair for node in self._nodes for pair in node.get("patternProperties", ())]
        without_value = [names for names, value in pairs if not self._shapes.possible([value])]
        banned = [shape for names in without_value for shape in self._key_shapes([names])]
        return [Remainder(shape, banned) if banned else shape for shape in self._key_shapes(conditions)]


@dataclasses.dataclass(frozen=True)
class Frame:
    """An array or an object that has not ended. The shapes of its goals are `Containers`."""

    is_array: bool
    depth: int
    members: Members
    rivals: Mapping[Goal, Sequence[Members]]  # for each goal that is still open

    @classmethod
    def opened(cls, goals: Sequence[Goal], depth: int) -> "Frame":
        """A frame with no members yet. The goals are all of arrays, or all of objects."""
        return cls(goals[0].shape.is_array, depth, {}, {goal: goal.shape.rivals_among(goal.excluded) for goal in goals})

    def closing_goals(self) -> list[Goal]:
        """The goals that it meets if it ends here."""
        return [goal for goal, rivals in self.rivals.items() if goal.shape.may_close(self.members, rivals)]

    def value(self) -> Container:
        return Container(self.is_array, frozenset(self.members.items()))

    @functools.cached_property
    def key_goals(self) -> list[Goal]:
        """What an object's next key may be."""
        return distinct(goal.shape.key_goals(self.members, rivals) for goal, rivals in self.rivals.items())

    @functools.cached_property
    def names(self) -> list[str]:
        """The keys that an object's schemas list."""
        return [name for goal in self.rivals for name in goal.shape.names]

    def likely_key(self, start: str) -> str:
        """The next key that begins with `start`, in the schema's order, with required keys first."""
        return next((name for name in self.names if name.startswith(start) and name not in self.members), "")

    def member_goals(self, key: Key) -> dict[Goal, list[Goal]]:
        """What the next member, which has this key, may become for each goal that is still open."""
        return {goal: goal.shape.member_goals(self.members, key, rivals) for goal, rivals in self.rivals.items()}

    def with_member(self, key: Key, value: Value, goals: Iterable[Goal]) -> "Frame":
        """The frame with one more member, after which only these of its goals are open."""
        rivals = {goal: [rival for rival in self.rivals[goal] if rival.get(key) == value] for goal in goals}
        return Frame(self.is_array, self.depth, {**self.members, key: value}, rivals)


def distinct(lists: Iterable[Sequence[Goal]]) -> list[Goal]:
    """The goals of all the lists, in order, and each once."""
    return list(dict.fromkeys(goal for goals in lists for goal in goals))
