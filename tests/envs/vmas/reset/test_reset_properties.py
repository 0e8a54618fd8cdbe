"""Property test: for scenarios generated from common features, the masked reset matches plain VMAS's `reset_at`."""

import random

import numpy as np
import pytest
import torch
import vmas
from scipy.stats import ks_2samp
from vmas.simulator.core import Agent, Landmark, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import ScenarioUtils

from marl import Task

ENV_COUNT = 12
STEP_COUNT = 60
MAX_STEPS = 8


class Feature:
    """One feature of a generated scenario. `rows` selects the envs being reset, and `env_index` is None for all."""

    allows_presampling = False

    def initialize_state(self, scenario):
        pass

    def reset(self, scenario, env_index, rows):
        pass

    def step(self, scenario):
        pass

    def get_radius(self, scenario, rows):
        return 0.0


class PerEnvCurriculum(Feature):
    def initialize_state(self, scenario):
        scenario.state["level"] = torch.zeros(ENV_COUNT, 1)
        scenario.solved = torch.zeros(scenario.world.batch_dim, dtype=torch.bool)

    def reset(self, scenario, env_index, rows):
        if env_index is not None and scenario.solved[env_index]:
            scenario.state["level"][env_index] += 1
        scenario.solved[rows] = False

    def step(self, scenario):
        arrived = scenario.has_arrived()
        if arrived.any():
            scenario.solved[arrived] = True

    def get_radius(self, scenario, rows):
        return 0.02 * scenario.state["level"][rows]


class BranchlessCurriculum(Feature):
    def initialize_state(self, scenario):
        scenario.state["age"] = torch.zeros(ENV_COUNT, 1)

    def step(self, scenario):
        scenario.state["age"] += 1

    def get_radius(self, scenario, rows):
        return 0.2 * (scenario.state["age"][rows] >= 30)


class WholeBatchCurriculum(Feature):
    """The reset of one env increases the difficulty of all envs."""

    def initialize_state(self, scenario):
        scenario.state["rank"] = torch.zeros(ENV_COUNT, 1)

    def reset(self, scenario, env_index, rows):
        if env_index is not None:
            scenario.state["rank"] += 0.002

    def get_radius(self, scenario, rows):
        return scenario.state["rank"][rows]


class EpisodeCounter(Feature):
    def initialize_state(self, scenario):
        scenario.state["episode_count"] = 0

    def reset(self, scenario, env_index, rows):
        scenario.state["episode_count"] = 0 if env_index is None else scenario.state["episode_count"] + 1

    def get_radius(self, scenario, rows):
        return 0.05 * (scenario.state["episode_count"] // 25)


class ClassLevelCounter(Feature):
    def reset(self, scenario, env_index, rows):
        type(scenario).reset_count += 1
        scenario.state["reset_count"] = type(scenario).reset_count


class StagedCurriculum(Feature):
    def initialize_state(self, scenario):
        scenario.state["stage"] = "easy"
        scenario.wins = torch.zeros(())

    def reset(self, scenario, env_index, rows):
        if scenario.wins > 20:
            scenario.state["stage"] = "hard"

    def step(self, scenario):
        scenario.wins = scenario.wins + scenario.has_arrived().sum()

    def get_radius(self, scenario, rows):
        return {"easy": 0.0, "hard": 0.2}[scenario.state["stage"]]


class NumpyNoise(Feature):
    def get_radius(self, scenario, rows):
        return np.random.uniform(0, 0.2)


class PythonNoise(Feature):
    def get_radius(self, scenario, rows):
        return random.choice([0.0, 0.1])


class PrivateGenerator(Feature):
    def initialize_state(self, scenario):
        scenario.generator = np.random.default_rng(7)

    def get_radius(self, scenario, rows):
        return scenario.generator.uniform(0, 0.2)


class SharedTorchSample(Feature):
    def get_radius(self, scenario, rows):
        return 0.2 * torch.rand(())


class RandomMass(Feature):
    def reset(self, scenario, env_index, rows):
        scenario.agent.mass = scenario.state["mass"] = random.uniform(0.8, 1.2)


class IndexDependentStart(Feature):
    def reset(self, scenario, env_index, rows):
        if env_index is not None and env_index % 5 == 3:
            scenario.agent.set_vel(torch.tensor([0.5, 0.0]), env_index)


class RandomWind(Feature):
    allows_presampling = True

    def initialize_state(self, scenario):
        scenario.wind = torch.zeros(scenario.world.batch_dim, 2)

    def reset(self, scenario, env_index, rows):
        scenario.wind[rows] = 0.01 * torch.randn_like(scenario.wind[rows])

    def step(self, scenario):
        scenario.agent.state.pos = scenario.agent.state.pos + scenario.wind


class SpawnedObstacle(Feature):
    allows_presampling = True

    def initialize_state(self, scenario):
        scenario.obstacle = Landmark("obstacle", collide=False)
        scenario.world.add_landmark(scenario.obstacle)

    def reset(self, scenario, env_index, rows):
        ScenarioUtils.spawn_entities_randomly(
            [scenario.obstacle, scenario.agent],
            scenario.world,
            env_index,
            0.1,
            x_bounds=(-0.1, 0.1),
            y_bounds=(-0.1, 0.1),
        )


class PerEnvConstant(Feature):
    allows_presampling = True

    def initialize_state(self, scenario):
        scenario.difficulty = torch.linspace(0, 0.2, scenario.world.batch_dim)[:, None]

    def get_radius(self, scenario, rows):
        return scenario.difficulty[rows]


FEATURES = Feature.__subclasses__()


def generate_scenario(features, ends_on_arrival):
    class Generated(BaseScenario):
        reset_count = 0

        def make_world(self, batch_dim, device):
            self._world = World(batch_dim, device)
            self.agent = Agent("agent_0")
            self.goal = Landmark("goal", collide=False)
            self.world.add_agent(self.agent)
            self.world.add_landmark(self.goal)
            self.state = {}
            for feature in features:
                feature.initialize_state(self)
            return self.world

        def reset_world_at(self, env_index=None):
            rows = slice(None) if env_index is None else slice(env_index, env_index + 1)
            for feature in features:
                feature.reset(self, env_index, rows)
            radius = 0.2 + sum(feature.get_radius(self, rows) for feature in features)
            offset = 2 * torch.rand(self.world.batch_dim if env_index is None else 1, 2) - 1
            self.goal.set_pos(radius * offset, env_index)

        def post_step(self):
            for feature in features:
                feature.step(self)

        def has_arrived(self):
            return self.world.get_distance(self.agent, self.goal) < 0

        def observation(self, agent):
            return torch.cat([self.goal.state.pos - agent.state.pos, agent.state.vel], -1)

        def reward(self, agent):
            return self.has_arrived().float()

        def done(self):
            return self.has_arrived() & ends_on_arrival

    return Generated


def compute_action_to_goal(observation):
    return (8 * observation[..., :2] - observation[..., 2:]).clamp(-1, 1)


def run_episodes(observation, step_envs, reset_envs):
    """Return each episode's first observation and each finished episode's length."""
    initial_observations = []
    lengths = []
    step_counts = torch.zeros(ENV_COUNT)
    for _ in range(STEP_COUNT):
        done = step_envs(compute_action_to_goal(observation))
        step_counts += 1
        lengths.append(step_counts[done])
        step_counts[done] = 0
        observation = reset_envs(done)
        initial_observations.append(observation[done])
    return torch.cat(initial_observations), torch.cat(lengths)


def run_in_plain_vmas(scenario_class, seed):
    env = vmas.make_env(scenario_class(), ENV_COUNT, seed=seed, max_steps=MAX_STEPS)

    def reset_envs(done):
        for index in done.nonzero().flatten().tolist():
            env.reset_at(index, return_observations=False)
        return env.scenario.observation(env.agents[0])

    def step_envs(action):
        _, _, done, _ = env.step([action])
        return done

    return env.scenario, *run_episodes(env.reset()[0], step_envs, reset_envs)


def run_in_marl(scenario_class, seed):
    env = Task(scenario_class, max_steps=MAX_STEPS).make(ENV_COUNT, seed, compile=False)

    def step_envs(action):
        next_data = env.step(env.observe().set(("agent", "action"), action[:, None]))["next"]
        return next_data["terminated"] | next_data["truncated"]

    def reset_envs(done=None):
        return env.reset(done)["agent", "observation"][:, 0]

    return env, *run_episodes(reset_envs(), step_envs, reset_envs)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=pytest.mark.medium if seed < len(FEATURES) else pytest.mark.slow)
        for seed in range(2 * len(FEATURES))
    ],
)
def test_generated_scenario_matches_plain_vmas_reset_at(seed):
    """Each feature appears once with features that allow pre-sampling, and once with any features."""
    generator = random.Random(seed)
    candidates = [feature for feature in FEATURES if feature.allows_presampling or seed >= len(FEATURES)]
    feature_classes = dict.fromkeys([FEATURES[seed % len(FEATURES)], *generator.sample(candidates, 2)])
    features = [feature_class() for feature_class in feature_classes]
    ends_on_arrival = generator.random() < 0.7
    reference_scenario, expected_observations, expected_lengths = run_in_plain_vmas(
        generate_scenario(features, ends_on_arrival), seed
    )
    env, initial_observations, lengths = run_in_marl(generate_scenario(features, ends_on_arrival), seed)

    is_presampled = env.describe_reset().startswith("pre-sampled")
    assert is_presampled == all(feature.allows_presampling for feature in features), env.describe_reset()
    if is_presampled:
        assert len(initial_observations.unique(dim=0)) == len(initial_observations)
        assert ks_2samp(initial_observations[:, :2].norm(dim=1), expected_observations[:, :2].norm(dim=1)).pvalue > 1e-3
        assert ks_2samp(lengths, expected_lengths).pvalue > 1e-3
    else:
        assert torch.equal(initial_observations, expected_observations)
        assert torch.equal(lengths, expected_lengths)
        assert repr(env.scenario.state) == repr(reference_scenario.state)
