"""Seeded property tests of the replay buffer and its samplers against a reference model, a Python list.

Each history has random writes, wrap-arounds, truncations and checkpoint restores.
"""

import dataclasses
import random
from types import SimpleNamespace

import pytest
import torch
from scipy import stats

from marl import Replay
from marl.data.hindsight import HindsightRelabeler
from marl.data.sampler import TransitionSampler
from marl.data.sequence_sampler import SequenceSampler
from marl.data.sum_tree import PRIORITY_EPSILON
from marl.envs.base import build_tensordict
from marl.specs import Box, Composite, Discrete

SEEDS = [
    *range(2),
    *(pytest.param(seed, marks=pytest.mark.medium) for seed in range(2, 8)),
    *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 20)),
]
WRITE_COUNT = 8
GAMMA = 0.5
ORIGINAL_GOAL = -1
ACHIEVED_GOAL = ("team", "observation", "achieved_goal")
DESIRED_GOAL = ("team", "observation", "desired_goal")
PIXEL = ("team", "observation", "pixel")


def compute_goal_reward(achieved, desired):
    return (achieved - desired)[..., 0]


def is_goal_reached(achieved, desired):
    return (achieved == desired)[..., 0]


@dataclasses.dataclass
class Step:
    terminated: bool
    truncated: bool
    alive: list[bool]
    next_alive: list[bool]
    rewards: list[float]


class History:
    """A replay buffer, and the list of all its transitions. Position `p` observes `2 * p`, and then `2 * p + 1`."""

    def __init__(self, seed, has_alive_mask=False):
        torch.manual_seed(seed)
        self.rng = random.Random(seed)
        self.num_envs = self.rng.randint(1, 4)
        self.num_agents = self.rng.randint(1, 3)
        self.capacity = self.rng.randint(self.num_envs, 8 * self.num_envs)
        self.done_probability = self.rng.choice([0.05, 0.2, 0.5])
        self.has_alive_mask = has_alive_mask
        self.terminates_at_goal = seed % 2 == 1
        self.env = self._make_env_stub()
        self.steps = []
        self.replay = Replay(self.env, self.capacity)

    def _make_env_stub(self):
        goal_spec = Box((self.num_agents, 1))
        pixel_spec = Box((self.num_agents, 1), 0, 255, torch.uint8)
        specs = {"observation": Composite({"achieved_goal": goal_spec, "desired_goal": goal_spec, "pixel": pixel_spec})}
        if self.has_alive_mask:
            specs["alive"] = Box((self.num_agents,), 0, 1, torch.bool)
        return SimpleNamespace(
            num_envs=self.num_envs,
            groups={"team": list(range(self.num_agents))},
            observation_spec=Composite({"team": Composite(specs)}),
            action_spec=Composite({"team": Composite({"action": Discrete(self.num_agents, 1000)})}),
            device=torch.device("cpu"),
            has_tensor_goal_functions=True,
            get_goal_functions=lambda: (compute_goal_reward, is_goal_reached if self.terminates_at_goal else None),
        )

    def iterate_writes(self):
        """After each random write, yield the number of transitions that it added."""
        for _ in range(WRITE_COUNT):
            new_count = self.num_envs * self.rng.randint(1, min(4, self.capacity // self.num_envs))
            self.steps += [self._sample_step() for _ in range(new_count)]
            self.replay.extend(self.make_batch(range(len(self.steps) - new_count, len(self.steps))))
            if self.rng.random() < 0.2:
                self.replay.truncate_episodes()
                for step in self.steps[-self.num_envs :]:
                    step.truncated = True
            if self.rng.random() < 0.3:
                state = self.replay.state_dict()
                self.replay = Replay(self.env, self.capacity)
                if self.rng.random() < 0.5:
                    self.replay.build_episode_index()
                self.replay.load_state_dict(state)
            yield new_count

    def _sample_step(self):
        def sample_alive_mask():
            return [not self.has_alive_mask or self.rng.random() < 0.9 for _ in range(self.num_agents)]

        return Step(
            terminated=self.rng.random() < self.done_probability,
            truncated=self.rng.random() < self.done_probability,
            alive=sample_alive_mask(),
            next_alive=sample_alive_mask(),
            rewards=[float(self.rng.randint(-8, 8)) for _ in range(self.num_agents)],
        )

    def make_batch(self, positions):
        steps = [self.steps[position] for position in positions]
        position_tensor = torch.tensor(list(positions))[:, None].expand(-1, self.num_agents)
        leaves = {
            ("team", "action"): position_tensor,
            ("next", "team", "reward"): torch.tensor([step.rewards for step in steps])[..., None],
            ("next", "terminated"): torch.tensor([step.terminated for step in steps]),
            ("next", "truncated"): torch.tensor([step.truncated for step in steps]),
        }
        for offset, prefix in enumerate([(), ("next",)]):
            observation = (2 * position_tensor + offset)[..., None]
            leaves[*prefix, *ACHIEVED_GOAL] = observation.float()
            leaves[*prefix, *DESIRED_GOAL] = torch.full(observation.shape, float(ORIGINAL_GOAL))
            leaves[*prefix, *PIXEL] = observation.to(torch.uint8)
        if self.has_alive_mask:
            leaves["team", "alive"] = torch.tensor([step.alive for step in steps])
            leaves["next", "team", "alive"] = torch.tensor([step.next_alive for step in steps])
        return build_tensordict(leaves, len(steps), self.env.groups)

    @property
    def stored_positions(self):
        return range(len(self.steps))[-self.capacity :]

    def is_done(self, position):
        return self.steps[position].terminated or self.steps[position].truncated

    def get_episode(self, position):
        """Return the stored positions of the episode that contains `position`."""
        first = last = position
        while first - self.num_envs in self.stored_positions and not self.is_done(first - self.num_envs):
            first -= self.num_envs
        while last + self.num_envs in self.stored_positions and not self.is_done(last):
            last += self.num_envs
        return range(first, last + 1, self.num_envs)

    def is_episode_start(self, position):
        return self.get_episode(position)[0] == position

    def get_n_step_span(self, position, n_step):
        """Return the positions whose rewards the n-step return at `position` sums."""
        span = [position]
        alive = self.steps[position].alive
        for later in range(position + self.num_envs, self.get_episode(position).stop, self.num_envs)[: n_step - 1]:
            next_alive = self.steps[span[-1]].next_alive
            any_agent_left = any(before and not after for before, after in zip(alive, next_alive, strict=True))
            if any_agent_left or self.steps[later].alive != alive:
                break
            span.append(later)
        return span


def get_observations(batch, key=ACHIEVED_GOAL):
    """Return the first agent's scalar observation as nested lists of integers."""
    return batch[key][..., 0, 0].long().tolist()


def compute_discounted_sum(rewards):
    return sum(GAMMA**delay * reward for delay, reward in enumerate(rewards))


@pytest.mark.parametrize("seed", SEEDS)
def test_buffer_holds_newest_transitions_and_samples_uniformly(seed):
    history = History(seed, has_alive_mask=seed % 2 == 1)
    for _ in history.iterate_writes():
        replay = history.replay
        stored = history.stored_positions
        transitions = replay[:]
        assert len(replay) == len(stored)
        assert (transitions == history.make_batch(stored)).all()
        assert (torch.cat(list(replay.iterate_chunks(3))) == transitions).all()
        observation = replay.gather_nested_field(("team", "observation"), torch.tensor(stored))
        assert torch.equal(observation["pixel"], transitions[PIXEL])

        newest = history.rng.randint(1, history.capacity + 2)
        positions, counts = replay.sample_positions(2000, newest).unique(return_counts=True)
        assert positions.tolist() == list(stored[-newest:])
        assert len(counts) == 1 or stats.chisquare(counts).pvalue > 1e-6


@pytest.mark.parametrize("seed", SEEDS)
def test_n_step_returns_equal_reference(seed):
    history = History(seed, has_alive_mask=seed % 2 == 1)
    for _ in history.iterate_writes():
        n_step = history.rng.randint(2, 6)
        next_batch = history.replay.gather(torch.tensor(history.stored_positions), n_step, GAMMA)["next"]
        spans = [history.get_n_step_span(position, n_step) for position in history.stored_positions]
        assert next_batch["steps"].tolist() == [len(span) for span in spans]
        assert get_observations(next_batch) == [2 * span[-1] + 1 for span in spans]
        assert next_batch["terminated"].tolist() == [history.steps[span[-1]].terminated for span in spans]
        for agent in range(history.num_agents):
            expected = [compute_discounted_sum(history.steps[step].rewards[agent] for step in span) for span in spans]
            assert next_batch["team", "reward"][:, agent, 0].tolist() == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_windows_are_consecutive_steps_of_one_episode(seed):
    history = History(seed)
    for _ in history.iterate_writes():
        length = history.rng.randint(1, 6)
        stored = history.stored_positions
        expected_starts = [history.is_episode_start(position) for position in stored]
        assert history.replay.is_episode_start(torch.tensor(stored)).tolist() == expected_starts
        windows = history.replay.windows(30, length)
        for observations, steps in zip(get_observations(windows), windows["step"].tolist(), strict=True):
            last_position = observations[-1] // 2
            episode = history.get_episode(last_position)
            last_step = episode.index(last_position)
            assert steps == list(range(last_step - length + 1, last_step + 1))
            assert observations == [2 * episode[max(step, 0)] for step in steps]


@pytest.mark.parametrize("seed", SEEDS)
def test_sequences_and_burn_in_follow_one_env_with_zero_weight_beyond_newest(seed):
    history = History(seed)
    num_sequences = 5
    for _ in history.iterate_writes():
        length = history.rng.randint(2, 4)
        n_step = history.rng.randint(1, 3)
        stored = history.stored_positions
        sampler = TransitionSampler(
            history.replay,
            batch_size=num_sequences * length,
            buffer_size=history.capacity,
            n_step=n_step,
            gamma=GAMMA,
            sequence_length=length,
        )
        batch = sampler()
        burn_in_batch = sampler.get_burn_in_batch(batch, "team")
        observations = get_observations(burn_in_batch, ACHIEVED_GOAL[1:])
        is_first = burn_in_batch["first"].tolist()
        for sequence, start in enumerate(batch["position"][:num_sequences].tolist()):
            positions = [start + history.num_envs * step for step in range(-length, length + n_step - 1)]
            trained_positions = positions[length : 2 * length]
            assert start in stored
            assert batch["position"][sequence::num_sequences].tolist() == trained_positions
            expected_weights = [position in stored for position in trained_positions]
            assert batch["weight"][sequence::num_sequences].tolist() == expected_weights
            assert len(observations) == len(positions)
            for time, position in enumerate(positions):
                if position in stored:
                    assert observations[time][sequence] == 2 * position
                    assert is_first[time][sequence] == history.is_episode_start(position)


@pytest.mark.parametrize("seed", SEEDS)
def test_prioritized_sampling_follows_reference_priorities(seed):
    history = History(seed)
    batch_size = 3000
    buffer_size = history.rng.randint(1, history.capacity)
    priority_exponent = history.rng.random()
    sampler_state = None
    priorities = {}
    max_priority = 1.0
    for new_count in history.iterate_writes():
        sampler = TransitionSampler(history.replay, batch_size, buffer_size, priority_exponent=priority_exponent)
        sampler.load_state_dict(sampler_state or sampler.state_dict())
        sampler.add_priorities(new_count)
        importance_exponent = history.rng.random()
        sampler.importance_exponent.fill_(importance_exponent)
        candidates = history.stored_positions[-buffer_size:]
        priorities = {position: priorities.get(position, max_priority) for position in candidates}

        batch = sampler()
        assert get_observations(batch) == (2 * batch["position"]).tolist()
        expected = torch.tensor(list(priorities.values()), dtype=torch.float64)
        indices = batch["position"] - candidates[0]
        counts = indices.bincount(minlength=len(expected))
        assert len(expected) == 1 or stats.chisquare(counts, batch_size * expected / expected.sum()).pvalue > 1e-6
        expected_weights = (expected[indices] / expected[indices].min()) ** -importance_exponent
        torch.testing.assert_close(batch["weight"], expected_weights.float())

        td_errors = 0.1 + 5 * torch.rand(len(priorities))
        sampler.update_priorities(batch, td_errors[indices])
        for index in indices.unique().tolist():
            priorities[candidates[index]] = (td_errors[index].item() + PRIORITY_EPSILON) ** priority_exponent
        max_priority = max(max_priority, *priorities.values())
        sampler_state = sampler.state_dict()


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("seed", SEEDS[:4] + SEEDS[8:14])
def test_hindsight_equals_replaying_episode_under_new_goal(seed, strategy):
    history = History(seed)
    for _ in history.iterate_writes():
        n_step = history.rng.randint(1, 4)
        positions = history.replay.sample_positions(40)
        relabeler = HindsightRelabeler(history.env, "team", strategy=strategy, relabel_ratio=2)
        batch = relabeler.gather(history.replay, positions, n_step=n_step, gamma=GAMMA)
        goals = get_observations(batch, DESIRED_GOAL)
        assert goals == get_observations(batch["next"], DESIRED_GOAL)
        outcomes = zip(
            get_observations(batch["next"]),
            batch["next", "team", "reward"][:, 0, 0].tolist(),
            batch["next", "terminated"].tolist(),
            strict=True,
        )
        for position, goal, outcome in zip(positions.tolist(), goals, outcomes, strict=True):
            episode = history.get_episode(position)
            span = history.get_n_step_span(position, n_step)
            rewards = [history.steps[step].rewards[0] for step in span]
            terminated = history.steps[span[-1]].terminated
            if goal != ORIGINAL_GOAL:
                goal_position, is_successor = divmod(goal, 2)
                candidates = {"future": episode[episode.index(position) :], "final": episode[-1:], "episode": episode}
                assert is_successor
                assert goal_position in candidates[strategy]
                if history.terminates_at_goal:
                    terminated = goal_position in span
                    span = span[: span.index(goal_position) + 1] if terminated else span
                rewards = [2 * step + 1 - goal for step in span]
            assert outcome == (2 * span[-1] + 1, compute_discounted_sum(rewards), terminated)


@pytest.mark.parametrize("seed", SEEDS)
def test_each_sequence_observation_is_first_or_succeeds_the_previous_one(seed):
    history = History(seed)
    num_sequences = 4
    length = 5
    sampler_state = None
    previous_observations = [None] * num_sequences
    for _ in history.iterate_writes():
        sampler = SequenceSampler(
            history.replay, "team", num_sequences=num_sequences, sequence_length=length, buffer_size=history.capacity
        )
        sampler.load_state_dict(sampler_state or sampler.state_dict())
        batch = sampler()
        sampler_state = sampler.state_dict()
        observations = get_observations(batch, ACHIEVED_GOAL[1:])
        fields = {name: batch[name][..., 0].tolist() for name in ("valid", "first", "terminated", "action")}
        for time in range(length):
            for sequence in range(num_sequences):
                item = {name: values[time][sequence] for name, values in fields.items()}
                observation = observations[time][sequence]
                previous_observation = previous_observations[sequence]
                previous_observations[sequence] = observation if item["valid"] else None
                if not item["valid"]:
                    continue
                position, is_successor = divmod(observation, 2)
                assert position in history.stored_positions
                assert item["first"] == (not is_successor)
                if is_successor:
                    assert item["action"] == position
                    assert item["terminated"] == history.steps[position].terminated
                    previous_position = position - history.num_envs
                    if previous_observation != observation - 1:
                        assert previous_observation == 2 * previous_position + 1
                        assert not history.is_done(previous_position)
