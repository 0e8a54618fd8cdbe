"""Which populations fall back to processes, and the reason that they give."""

import pytest

import marl
from marl.training.population.member import Member
from marl.training.population.vectorization import find_fallback
from tests.support import shared_state
from tests.support.populations import SPREAD_TASK, TRAIN_OPTIONS, make_maddpg
from tests.support.toy_scenarios import Counting
from tests.support.user_networks import CountingNetwork

WEIGHTS = [1.0]


class PrintingStep(Counting):
    def post_step(self):
        print(self.count.tolist())


def double_first_item(row, policies, items=WEIGHTS):
    items[0] *= 2


def make_member(task, algorithm=None, **options):
    values = {"task": task, "algorithm": algorithm or make_maddpg(), "compile": False, **TRAIN_OPTIONS, **options}
    return Member.from_train_arguments(0, "seed-0", values)


@pytest.mark.parametrize(
    ("task", "options", "state_name"),
    [
        (shared_state.ClassCounter, {}, "step_count"),
        (shared_state.AliasedList, {}, "RESET_LOG"),
        (shared_state.GlobalGenerator, {}, "GENERATOR"),
        (shared_state.GlobalIterator, {}, "LEVELS"),
        (shared_state.Curriculum, {"callback": shared_state.increase_level}, "level"),
        (marl.Task(shared_state.Curriculum, weights=WEIGHTS), {"callback": double_first_item}, "weights"),
        (Counting, {"algorithm": make_maddpg(actor_network=shared_state.ClassCounterNetwork)}, "call_count"),
        (Counting, {"algorithm": make_maddpg(actor_network=shared_state.make_network_with_backbone)}, "BACKBONE"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_shared_state_is_found_and_left_unchanged(task, options, state_name):
    fallback = find_fallback([make_member(task, **options)], why_not_compiled="compile is False")
    assert fallback == (f"they would share the mutable state {state_name!r}", True)
    assert shared_state.RESET_LOG == []


def test_constants_instance_state_and_unrelated_callback_state_are_not_shared_state():
    rows = []
    task = marl.Task(shared_state.Curriculum, weights=[2.0])

    def evaluate_and_record(row, policies):
        row["score"] = marl.evaluate(task, policies).returns["agent"].mean()
        rows.append(row)

    member = make_member(task, make_maddpg(actor_network=CountingNetwork), callback=evaluate_and_record)
    assert find_fallback([member], why_not_compiled="compile is False") == ("compile is False", False)


@pytest.mark.parametrize(
    ("task", "reason"),
    [
        ("gym/Pendulum-v1", "gym/Pendulum-v1 is not a VMAS scenario"),
        (PrintingStep, "the step of PrintingStep does not compile: "),
        # The fixture `skip_reset_analysis` rejects the proof for pre-sampled initial states.
        (Counting, "the reset of Counting runs outside the compiled step (it uses the scenario's own one-env reset"),
    ],
)
def test_env_outside_the_graph_is_named(task, reason):
    assert find_fallback([make_member(task)], why_not_compiled=None).reason.startswith(reason)


def test_bundled_scenario_needs_no_fallback():
    assert find_fallback([make_member(SPREAD_TASK)], why_not_compiled=None) is None
