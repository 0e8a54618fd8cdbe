"""All-pairs test case generation."""

import itertools


def make_pairwise_cases(**axes):
    """Return tuples, with one value for each axis, in which every pair of values from two axes occurs.

    The selection is greedy and deterministic. Use it as
    `pytest.mark.parametrize("adapter, call", make_pairwise_cases(adapter=[...], call=[...]))`.
    """
    values = [list(axis) for axis in axes.values()]
    candidates = {
        indices: set(itertools.combinations(enumerate(indices), 2))
        for indices in itertools.product(*(range(len(axis)) for axis in values))
    }
    uncovered_pairs = set().union(*candidates.values())
    cases = []
    while uncovered_pairs:
        best = max(candidates, key=lambda indices: len(candidates[indices] & uncovered_pairs))
        uncovered_pairs -= candidates.pop(best)
        cases.append(tuple(axis[index] for axis, index in zip(values, best, strict=True)))
    return cases
