"""When a step is compiled, and how it is retraced after a Python value changes."""

import pytest

from marl import Task
from tests.support.toy_scenarios import Counting, add_random_actions
from tests.support.tracing import (
    AgeScenario,
    CollisionScenario,
    assert_compiled_equals_eager,
    collect_rollout,
    compare_short_episodes,
)


def test_minimal_scenario_compiles_without_warnings(interpreted, caplog):
    assert assert_compiled_equals_eager(Task(Counting)).compiled
    assert not caplog.records


def test_auto_compiles_from_256_envs(interpreted):
    assert not Task(Counting).make(255).compiled
    assert Task(Counting).make(256).compiled


def test_missing_cpp_compiler_falls_back_with_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not Task(Counting).make(256).compiled
    (message,) = caplog.messages
    assert "no C++ compiler" in message


def test_method_added_to_the_class_after_tracing_takes_effect(interpreted):
    class PatchedScenario(AgeScenario):
        pass

    env = Task(PatchedScenario).make(2, compile=True)
    collect_rollout(env, 3)
    PatchedScenario.reward = lambda self, agent: self.age * 0
    assert not env.step(add_random_actions(env, env.observe()))["next", "agent", "reward"].any()


class UnreadHistory(CollisionScenario):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.history = [*getattr(self, "history", []), "reset"]

    def reward(self, agent):
        return agent.state.pos[:, 0] * getattr(self, "weight", 1.0)


class EarlyStage(CollisionScenario):
    """Its stage changes during the resets that the tracer samples."""

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.count += 1
        self.stage = "easy" if self.count < 4 else "hard"

    def reward(self, agent):
        return self.total + (self.stage == "hard")


@pytest.mark.medium
@pytest.mark.parametrize("scenario", [UnreadHistory, EarlyStage])
def test_step_stays_compiled_when_a_reset_changes_a_list_or_string(scenario, interpreted):
    assert compare_short_episodes(scenario).compiled
