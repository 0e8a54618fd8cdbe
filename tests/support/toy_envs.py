"""Tiny PettingZoo and Gymnasium environments with known optimal returns. Each class is a valid task source."""

import os
import random
import signal
import time

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

STEP_NUMBER = spaces.Box(0, 100, (1,))


class ToyEnv(ParallelEnv):
    """The base class of the PettingZoo test envs.

    Subclasses override `observe`, `reward`, `info`, `get_done_flags` and `get_joining_agents`. By default each agent
    observes the step number and gets reward 1.

    Args:
        observations: The observation space of every agent.
        actions: The action space of every agent. The default is `Discrete(2)`.
        agents: The number of agents.
        length: The step on which all agents terminate.
    """

    def __init__(self, observations=STEP_NUMBER, actions=None, agents=2, length=1):
        self.metadata = {"name": type(self).__name__}
        self.render_mode = None
        self.possible_agents = [f"agent_{index}" for index in range(agents)]
        self.observations = observations
        self.actions = actions or spaces.Discrete(2)
        self.length = length

    def observation_space(self, agent):
        return self.observations

    def action_space(self, agent):
        return self.actions

    def observe(self, agent):
        return np.array([self.steps], np.float32)

    def reward(self, agent, action):
        return 1.0

    def info(self, agent):
        return {}

    def get_done_flags(self, agent):
        """Return whether `agent` terminates on this step, and whether it is truncated."""
        return self.steps >= self.length, False

    def get_joining_agents(self):
        return self.possible_agents if self.steps == 0 else []

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        self.steps = 0
        self.agents = list(self.get_joining_agents())
        return self._get_observations_and_infos(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents), f"Actions for {list(actions)}, but the agents are {self.agents}"
        self.steps += 1
        agents = [*self.agents, *self.get_joining_agents()]
        rewards = {agent: self.reward(agent, actions[agent]) if agent in actions else 0.0 for agent in agents}
        terminated = {agent: self.get_done_flags(agent)[0] for agent in agents}
        truncated = {agent: self.get_done_flags(agent)[1] for agent in agents}
        self.agents = [agent for agent in agents if not (terminated[agent] or truncated[agent])]
        observations, infos = self._get_observations_and_infos(agents)
        return observations, rewards, terminated, truncated, infos

    def _get_observations_and_infos(self, agents):
        # The order is reversed to check that the adapter does not depend on the order of a dict.
        self.last_observations = {agent: self.observe(agent) for agent in reversed(agents)}
        return self.last_observations, {agent: self.info(agent) for agent in reversed(agents)}


class CountingEnv(ToyEnv):
    """Observes the step number and gets reward 1. Step `length` is `"truncated"`, `"terminated"` or `"both"`."""

    def __init__(self, length=5, ending="truncated"):
        super().__init__(length=length)
        self.ending = ending

    def get_done_flags(self, agent):
        is_done = self.steps >= self.length
        return is_done and self.ending != "truncated", is_done and self.ending != "terminated"


class CountingGym(gymnasium.Env):
    """`CountingEnv` for Gymnasium. It reuses its observation array, and reports the step number in its info."""

    observation_space = STEP_NUMBER
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, ending="truncated"):
        self.length = length
        self.ending = ending
        self.count = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = np.zeros(1, np.float32)
        return self.count, {"count": 0}

    def step(self, action):
        self.count += 1
        is_done = bool(self.count[0] >= self.length)
        terminated = is_done and self.ending != "truncated"
        truncated = is_done and self.ending != "terminated"
        return self.count, 1.0, terminated, truncated, {"count": int(self.count[0])}


class DeadAgents(ToyEnv):
    """Three agents that leave at steps 2, 5 and 9. Agent `i` gets reward `i + 1`, so the returns are 2, 10 and 27.

    With `masks` of `"observation"` or `"info"`, action `step % 3` is invalid and raises, and the mask of an
    agent that is leaving allows nothing. Agents in `truncated` are truncated instead of terminated.
    """

    def __init__(self, masks=None, continuous=False, truncated=()):
        masked_space = spaces.Dict(observation=STEP_NUMBER, action_mask=spaces.MultiBinary(3))
        actions = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(3)
        super().__init__(masked_space if masks == "observation" else STEP_NUMBER, actions, agents=3)
        self.masks = masks
        self.truncated = truncated

    def get_done_flags(self, agent):
        is_done = self.steps == (2, 5, 9)[self.possible_agents.index(agent)]
        return is_done and agent not in self.truncated, is_done and agent in self.truncated

    def get_action_mask(self, agent):
        return ((np.arange(3) != self.steps % 3) & (not any(self.get_done_flags(agent)))).astype(np.int8)

    def observe(self, agent):
        observation = super().observe(agent)
        if self.masks == "observation":
            return {"action_mask": self.get_action_mask(agent), "observation": observation}
        return observation

    def info(self, agent):
        return {"action_mask": self.get_action_mask(agent)} if self.masks == "info" else {}

    def reward(self, agent, action):
        if self.masks and action == (self.steps - 1) % 3:
            raise ValueError(f"{agent} took the invalid action {action}")
        return self.possible_agents.index(agent) + 1.0


class LateArrival(ToyEnv):
    """`agent_0` acts on steps 1 to 4. `agent_1` joins on step 2 and acts on steps 3 to 6. Each reward is 1."""

    def get_joining_agents(self):
        return {0: ["agent_0"], 2: ["agent_1"]}.get(self.steps, [])

    def get_done_flags(self, agent):
        return self.steps == {"agent_0": 4, "agent_1": 6}[agent], False


class XorObservations(ToyEnv):
    """The reward is 1 for the XOR of two bits under different keys. With only one key, the expected reward is 0.5."""

    def __init__(self):
        super().__init__(spaces.Dict(left=spaces.Box(0, 1, (1,)), right=spaces.Dict(bit=spaces.Discrete(2))))

    def observe(self, agent):
        left, right = self.rng.integers(2, size=2)
        return {"right": {"bit": right}, "left": np.array([left], np.float32)}

    def reward(self, agent, action):
        return float(
            action == int(self.last_observations[agent]["left"][0]) ^ self.last_observations[agent]["right"]["bit"]
        )


class MaskedActions(ToyEnv):
    """Action `a` of four has reward `a`. One is invalid and raises: the last with probability 2/3, else any.

    The mask is not in the observation, so a learner that ignores it prefers the invalid action. Episodes last 4 steps.
    """

    def __init__(self):
        super().__init__(actions=spaces.Discrete(4), length=4)
        self.invalid_actions = {}

    def info(self, agent):
        self.invalid_actions[agent] = 3 if self.rng.random() < 2 / 3 else self.rng.integers(4)
        return {"action_mask": (np.arange(4) != self.invalid_actions[agent]).astype(np.int8)}

    def reward(self, agent, action):
        if action == self.invalid_actions[agent]:
            raise ValueError(f"{agent} took the invalid action {action}")
        return float(action)


class ImageObservations(ToyEnv):
    """The reward is 1 for selecting the bright half, left or right, of a uint8 image of `shape`."""

    def __init__(self, shape=(8, 8, 3)):
        super().__init__(spaces.Box(0, 255, tuple(shape), np.uint8))

    def observe(self, agent):
        image = np.zeros(self.observations.shape, np.uint8)
        np.array_split(image, 2, axis=1)[self.rng.integers(2)][:] = 255
        return image

    def reward(self, agent, action):
        return float(action == (self.last_observations[agent][:, -1].max() > 0))


class NestedActions(ToyEnv):
    """Observes a bit. The maximum reward, 3, needs a `move` of `bit - 0.5` and a `signal` of `(bit + 1, bit)`."""

    def __init__(self):
        signal = spaces.Tuple((spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 2])))
        super().__init__(spaces.Box(0, 1, (1,)), spaces.Dict(move=spaces.Box(-1, 1, (2,)), signal=signal))

    def observe(self, agent):
        return self.rng.integers(2, size=1).astype(np.float32)

    def reward(self, agent, action):
        assert self.actions.contains(action), action
        bit = self.last_observations[agent][0]
        message, switches = action["signal"]
        return float(1 - np.abs(action["move"] - (bit - 0.5)).mean() + (message == bit + 1) + (switches == bit).mean())


class GlobalRngEnv(ToyEnv):
    """Observes samples from the global generators, and occasionally reports one in its info."""

    def __init__(self):
        super().__init__(spaces.Box(-np.inf, np.inf, (4,)))
        self.construction_sample = np.random.rand()

    def observe(self, agent):
        return np.array(
            [np.random.randn(), random.random(), torch.rand(()).item(), self.construction_sample], np.float32
        )

    def info(self, agent):
        return {"rare": random.random()} if random.random() < 0.1 else {}

    def get_done_flags(self, agent):
        return random.random() < 0.2, False


class FailingEnv(ToyEnv):
    """On step 3, `agent_1` observes `position` and gets `step_reward`.

    With a `failure` of "raise", "die" or "hang", that step fails. Before it hangs, it creates the file `marker_path`.
    """

    def __init__(self, position=(0.0, 0.0), step_reward=0.0, failure=None, marker_path=None):
        super().__init__(spaces.Dict(position=spaces.Box(-1, 1, (2,))), length=5)
        self.position = position
        self.step_reward = step_reward
        self.failure = failure
        self.marker_path = marker_path

    def observe(self, agent):
        return {"position": np.array(self.position if (agent, self.steps) == ("agent_1", 3) else (0.0, 0.0))}

    def reward(self, agent, action):
        if (agent, self.steps) != ("agent_1", 3):
            return 0.0
        if self.failure == "raise":
            raise KeyError("injected failure")
        if self.failure == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.failure == "hang":
            self.marker_path.touch()
            time.sleep(60)
        return self.step_reward


class TwoStep(ToyEnv):
    """The two-step game of Rashid et al. (2018). Agent 0 selects the payoffs: all 7, or [[0, 1], [1, 8]]."""

    def __init__(self):
        super().__init__(spaces.MultiDiscrete([3, 2]), length=2)

    def reset(self, seed=None, options=None):
        self.stage = 0
        return super().reset(seed, options)

    def step(self, actions):
        self.payoff = (0, 7, (0, 1, 8)[sum(actions.values())])[self.stage]
        self.stage = self.stage or 1 + actions["agent_0"]
        return super().step(actions)

    def observe(self, agent):
        return np.array([self.stage, self.possible_agents.index(agent)])

    def reward(self, agent, action):
        return float(self.payoff)


class TaggedGoals(gymnasium.Env):
    """The achieved goal is `100 * episode + step`. The desired goal, -1, is never reached in the 10 steps."""

    observation_space = spaces.Dict({name: spaces.Box(-1, 1e6, (1,)) for name in ("achieved_goal", "desired_goal")})
    action_space = spaces.Discrete(2)
    episode = 0

    def _get_observation(self):
        goals = {"achieved_goal": 100 * self.episode + self.steps, "desired_goal": -1}
        return {name: np.array([goal], np.float32) for name, goal in goals.items()}

    def reset(self, *, seed=None, options=None):
        self.episode = self.episode + 1
        self.steps = 0
        return self._get_observation(), {}

    def step(self, action):
        self.steps += 1
        return self._get_observation(), -1.0, False, self.steps == 10, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0


class EndingGoals(TaggedGoals):
    """Reaching a goal would terminate. As in Gymnasium-Robotics' mazes, `compute_terminated` takes no batch."""

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) == 0)


def set_random_actions(env, data):
    """Write a random valid action for every group into `data`."""
    for group in env.groups:
        mask = data.get((group, "action_mask"))
        data[group, "action"] = env.action_spec[group, "action"].rand(env.num_envs, mask=mask)
    return data


def collect_random_steps(env, steps):
    """Reset `env` and return the data of `steps` random steps, with a masked reset after each."""
    data = env.reset()
    transitions = []
    for _ in range(steps):
        transitions.append(env.step(set_random_actions(env, data)))
        data = env.reset(data["next", "terminated"] | data["next", "truncated"])
    return transitions
