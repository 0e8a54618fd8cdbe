"""The proof that a function team keeps no state."""

import torch

from marl.training.stateless import is_stateless

OBSERVED_ROWS = []


def test_function_of_constants_and_stateless_functions_is_stateless():
    scale = 2.0

    def scale_observation(observation):
        return torch.tanh(scale * observation)

    assert is_stateless(lambda observation: -scale_observation(observation))


def test_function_with_mutable_reference_is_not_stateless():
    call_count = 0

    def increment_closure(observation):
        nonlocal call_count
        call_count += 1

    def append_to_default(observation, history=[]):  # noqa: B006
        history.append(observation)

    def append_in_generator(observation):
        return all(OBSERVED_ROWS.append(row) for row in observation)

    def call_stateful_function(observation):
        return increment_closure(observation)

    functions = [increment_closure, append_to_default, append_in_generator, call_stateful_function]
    for function in [*functions, OBSERVED_ROWS.append]:
        assert not is_stateless(function), function
