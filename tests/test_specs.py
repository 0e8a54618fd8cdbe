"""Specs, on literal examples."""

import json
import math

import pytest
import torch

from marl import UsageError
from marl.specs import Box, Composite, Discrete, MultiDiscrete, from_json

BOUNDED_BOX = Box((3, 2), low=(0, -10), high=(1, 30))
NESTED_SPEC = Composite(
    {"b": Box((3, 2), low=-1, high=1), "a": Composite({"x": Discrete(3, 2), "y": MultiDiscrete(3, (2, 5))})}
)
SPECS = [
    BOUNDED_BOX,
    Box((3, 2, 5)),
    Box((3, 2), low=(0, -math.inf), high=(math.inf, 4)),
    Box((3,), low=-1, high=1),
    Box((3, 4, 4, 1), low=0, high=255, dtype=torch.uint8),
    Discrete(3, 5),
    MultiDiscrete(3, (2, 7)),
    NESTED_SPEC,
]


@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_sample_is_valid_and_encodes_to_num_features(spec):
    value = spec.rand(7)
    assert spec.fault(value) is None
    assert spec.encode(value).shape == (7, 3, spec.num_features)


@pytest.mark.parametrize("spec", SPECS, ids=repr)
def test_spec_round_trips_through_strict_json(spec):
    assert from_json(json.loads(json.dumps(spec.to_json(), allow_nan=False))) == spec


def test_samples_cover_the_range_of_each_axis():
    samples = BOUNDED_BOX.rand(5000).flatten(0, 1)
    torch.testing.assert_close(samples.amin(0), torch.tensor([0.0, -10]), atol=0.05, rtol=0)
    torch.testing.assert_close(samples.amax(0), torch.tensor([1.0, 30]), atol=0.05, rtol=0)


def test_action_mask_covers_the_discrete_leaves_in_key_order():
    mask = torch.tensor([0, 1, 1, 0, 0, 0, 1, 0, 1], dtype=torch.bool).expand(200, 3, 9)
    samples = NESTED_SPEC.rand(200, mask=mask)["a"]
    assert samples["x"].unique().tolist() == [1]
    assert samples["y"][..., 0].unique().tolist() == [0]
    assert samples["y"][..., 1].unique().tolist() == [2, 4]


def test_multi_discrete_encodes_to_concatenated_one_hot_vectors():
    assert MultiDiscrete(1, (2, 3)).encode(torch.tensor([[1, 0]])).tolist() == [[0, 1, 1, 0, 0]]


def test_box_normalizes_bounded_axes():
    spec = Box((1, 2), low=(0, -10), high=(1, 30))
    assert spec.encode(torch.tensor([[1.0, 0]]), normalize=True).tolist() == [[1, -0.5]]


def test_fault_describes_the_invalid_element():
    assert BOUNDED_BOX.fault(torch.tensor([[0.5, 31.0]] * 3)) == "holds 31, outside -10 to 30"
    assert BOUNDED_BOX.fault(torch.full((3, 2), math.nan)) == "holds NaN"


@pytest.mark.parametrize(
    ("make_spec", "message"),
    [
        (lambda: Box((1, 1), low=1, high=0), "space's lower bound"),
        (lambda: Box((2, 1), low=math.nan, high=1), "space's lower bound"),
        (lambda: Box((2, 10**12)), "axis of a space"),
        (lambda: Box((2, -1)), "axis of a space"),
        (lambda: Box((10**5, 10**5)), "size of a space"),
        (lambda: Discrete(2, 0), "size of a discrete space"),
        (lambda: Discrete(2, 2.5), "size of a discrete space"),
        (lambda: Discrete(10**12, 2), "axis of a space"),
        (lambda: MultiDiscrete(2, [3, 2**24 + 1]), "size of a discrete space"),
    ],
)
def test_invalid_spec_raises_usage_error(make_spec, message):
    with pytest.raises(UsageError, match=message):
        make_spec()
