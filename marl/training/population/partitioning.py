"""Groups the runs that can share one vectorised program."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import pairwise

from marl.algorithms import Algorithm
from marl.algorithms.structure_key import get_structure_key


def make_compatibility_key(value: object) -> object:
    """Return a key for teams or options of `train`. Runs with equal keys have the same graphs and update schedule."""
    if isinstance(value, Algorithm):
        return get_structure_key(value)
    if isinstance(value, Mapping):
        return {name: make_compatibility_key(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [make_compatibility_key(item) for item in value]
    return value if isinstance(value, Hashable) and type(value).__module__ != "torch" else id(value)


def group_by_key[Item](items: Iterable[Item], get_key: Callable[[Item], object]) -> list[list[Item]]:
    """Group `items` by equal keys, in order of first appearance. The keys need not be hashable."""
    keys: list[object] = []
    groups: list[list[Item]] = []
    for item in items:
        key = get_key(item)
        if key not in keys:
            keys.append(key)
            groups.append([])
        groups[keys.index(key)].append(item)
    return groups


def split_evenly[Item](items: Sequence[Item], max_size: int) -> list[list[Item]]:
    """Split `items` into the fewest lists of at most `max_size`. Equal lengths let them share a compiled program."""
    list_count = math.ceil(len(items) / max_size)
    boundaries = [math.ceil(index * len(items) / list_count) for index in range(list_count + 1)]
    return [list(items[start:stop]) for start, stop in pairwise(boundaries)]
