"""Property tests of seeded random specs, against a NumPy reference."""

import json
import math

import numpy as np

from marl.specs import Box, from_json, get_nested
from tests.support.random_specs import BATCH_SIZE, SEEDS, assert_valid_value, flatten_per_agent, make_random_case


def encode_with_numpy(spec, value, normalize):
    features = []
    for key, leaf in spec.leaves():
        elements = flatten_per_agent(get_nested(value, key), leaf)
        if not isinstance(leaf, Box):
            features += [np.eye(size)[elements[..., index].astype(int)] for index, size in enumerate(leaf.sizes)]
        elif normalize:
            low = flatten_per_agent(leaf.low, leaf)
            high = flatten_per_agent(leaf.high, leaf)
            with np.errstate(invalid="ignore"):
                rescaled = np.nan_to_num((2 * elements - low - high) / (high - low))
            features.append(np.where(np.isfinite(high - low), rescaled, elements - np.clip(0, low, high)))
        else:
            features.append(elements)
    return np.concatenate(features, -1)


def describe_leaves(spec):
    return [(key, type(leaf), leaf.shape, leaf.low.tolist(), leaf.high.tolist()) for key, leaf in spec.leaves()]


def test_samples_are_valid_and_encode_like_the_reference():
    for seed in SEEDS:
        _, spec, mask = make_random_case(seed)
        value = spec.rand(BATCH_SIZE, mask=mask)
        assert_valid_value(spec, value, mask)
        assert spec.fault(value) is None
        keys = [key for key, _ in spec.leaves()]
        assert keys == sorted(keys)

        expected_features = encode_with_numpy(spec, value, normalize=False)
        expected_normalized = encode_with_numpy(spec, value, normalize=True)
        np.testing.assert_allclose(spec.encode(value), expected_features)
        np.testing.assert_allclose(spec.encode(value, normalize=True), expected_normalized, atol=1e-4)
        assert spec.num_features == expected_features.shape[-1]


def test_json_round_trip_preserves_bounds_and_equality_distinguishes_specs():
    specs = [make_random_case(seed)[1] for seed in SEEDS]
    for spec, other_spec in zip(specs, reversed(specs), strict=True):
        restored_spec = from_json(json.loads(json.dumps(spec.to_json(), allow_nan=False)))
        assert describe_leaves(restored_spec) == describe_leaves(spec)
        assert restored_spec == spec
        assert (other_spec == spec) == (describe_leaves(other_spec) == describe_leaves(spec))


def test_fault_names_the_key_of_one_invalid_element():
    for seed in SEEDS:
        rng, spec, _ = make_random_case(seed)
        leaves = list(spec.leaves())
        key, leaf = leaves[rng.integers(len(leaves))]
        index = tuple(rng.integers(leaf.shape).tolist())
        invalid_elements = [math.nan, math.inf, leaf.low[index] - 1, leaf.high[index] + 1]
        if not isinstance(leaf, Box):
            invalid_elements.append(0.5)
        for element in invalid_elements:
            value = spec.rand(BATCH_SIZE).float()
            get_nested(value, key)[rng.integers(BATCH_SIZE), *index] = element
            assert spec.fault(value).startswith(" ".join([*map(repr, key), "holds"]))
