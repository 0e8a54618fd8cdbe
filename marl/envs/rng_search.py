"""Finds the random number generators that a user's scenario or function holds, apart from the global ones."""

import inspect
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch

Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator

SEARCH_DEPTH = 4
MAX_SEARCHED_ITEMS = 37
"""Only this many leading items of a list or tuple are searched."""


def find_generators(owners: Iterable[object]) -> Iterator[Generator]:
    """Yield the generators within `SEARCH_DEPTH` references of the attributes of `owners`, breadth first."""
    frontier = [value for owner in owners for value in vars(owner).values()]
    visited_ids = set()
    for _ in range(SEARCH_DEPTH):
        children: list[object] = []
        for value in frontier:
            if id(value) in visited_ids or inspect.ismodule(value) or inspect.isclass(value):
                continue
            visited_ids.add(id(value))
            if isinstance(value, Generator) and not isinstance(value, random.SystemRandom):
                yield value
            elif isinstance(value, list | tuple):
                children += value[:MAX_SEARCHED_ITEMS]
            else:
                attributes = value if isinstance(value, dict) else getattr(value, "__dict__", {})
                children += attributes.values()
        frontier = children


def find_scenario_generators(scenario: object) -> list[Generator]:
    """Return the generators in the attributes of `scenario`, of its classes, and of their modules."""
    classes = type(scenario).__mro__[:-1]
    modules = [sys.modules[cls.__module__] for cls in classes if cls.__module__ in sys.modules]
    return list(find_generators([scenario, *classes, *modules]))


def find_function_generators(function: Callable[..., object]) -> list[Generator]:
    """Return the generators in a callable's attributes, closure, default and bound arguments, and module globals."""
    if isinstance(function, partial):
        arguments = SimpleNamespace(positional=function.args, keywords=function.keywords)
        return [*find_function_generators(function.func), *find_generators([arguments])]
    routine = function if inspect.isroutine(function) else type(function).__call__
    references = [function, getattr(function, "__self__", None)]
    references += [getattr(routine, name, None) for name in ("__globals__", "__defaults__", "__kwdefaults__")]
    for cell in getattr(routine, "__closure__", None) or ():
        with suppress(ValueError):  # The cell of a variable that is not assigned yet.
            references.append(cell.cell_contents)
    return list(find_generators([SimpleNamespace(references=references)]))


def serialize_generators(generators: list[Generator]) -> list[bytes]:
    """Return the state of each generator as bytes, which change when the generator is used."""
    return [
        generator.get_state().numpy().tobytes() if isinstance(generator, torch.Generator) else pickle.dumps(generator)
        for generator in generators
    ]


def seed_generator(generator: Generator, seed: int) -> None:
    """Reseed `generator` in place."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)
