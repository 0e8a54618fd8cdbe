"""One small task for each supported library, with fault injection.

Episodes last 3 steps with a reward of 1 per step. The option `fault` names the fault. It occurs in the last agent's
data, in each call of `method` (`"make"`, `"reset"`, `"step"` or `"close"`) once the env has taken `after_steps` steps
since its construction.
"""

import math
import os
import signal

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario

EPISODE_LENGTH = 3
DISABLE_FAULTS_VARIABLE = "MARL_TEST_DISABLE_FAULTS"
OBSERVATION_SPACE = spaces.Box(-np.inf, np.inf, (2,))
FAULTY_OBSERVATIONS = {
    "nan observation": [0, math.nan],
    "infinite observation": [0, -math.inf],
    "wrong shape": [0.0, 0.0, 0.0],
    "text observation": ["a", "b"],
    "integer observation": [0, 0],
}
FAULTY_REWARDS = {"nan reward": math.nan, "infinite reward": math.inf, "two rewards": [1.0, 1.0]}


class FaultInjector:
    """Counts an env's steps, and activates the fault in the calls in which it is due."""

    def __init__(self, fault=None, method="step", after_steps=0):
        self.fault = fault
        self.method = method
        self.after_steps = after_steps
        self.step_count = 0
        self.active_fault = None
        self.begin_call("make")

    def begin_call(self, method):
        if method == "step":
            self.step_count += 1
        is_due = method == self.method and self.step_count >= self.after_steps
        self.active_fault = self.fault if is_due and DISABLE_FAULTS_VARIABLE not in os.environ else None
        if self.active_fault == "raise":
            raise KeyError("injected failure")
        if self.active_fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)

    def get_observation(self):
        return FAULTY_OBSERVATIONS.get(self.active_fault, [0.0, 0.0])

    def get_reward(self):
        return FAULTY_REWARDS.get(self.active_fault, 1.0)


class FaultyGymEnv(gymnasium.Env):
    """Has a discrete action, or a `Box` action from `low` to `high`. It asserts that each action is valid."""

    observation_space = OBSERVATION_SPACE

    def __init__(self, length=EPISODE_LENGTH, low=None, high=None, **fault_options):
        self.injector = FaultInjector(**fault_options)
        self.length = length
        self.action_space = spaces.Discrete(2) if low is None else spaces.Box(low, high, (2,))

    def reset(self, *, seed=None, options=None):
        self.injector.begin_call("reset")
        self.step_count = 0
        observation = np.array(self.injector.get_observation())
        return observation if self.injector.active_fault == "old api" else (observation, {})

    def step(self, action):
        assert self.action_space.contains(action) and np.isfinite(action).all()
        self.injector.begin_call("step")
        self.step_count += 1
        observation = np.array(self.injector.get_observation())
        results = (observation, self.injector.get_reward(), self.step_count >= self.length, False, {})
        return results[:4] if self.injector.active_fault == "old api" else results

    def render(self):
        return np.full((8, 8, 3), 128, np.uint8)

    def close(self):
        self.injector.begin_call("close")


class FaultyParallelEnv(ParallelEnv):
    """`blue_0` acts in a `FaultyGymEnv`, and its opponent `red_0` gets a reward of -1."""

    possible_agents = ("red_0", "blue_0")
    state_space = OBSERVATION_SPACE

    def __init__(self, **options):
        self.blue_env = FaultyGymEnv(**options)
        self.injector = self.blue_env.injector
        self.metadata = {}
        self.render = self.blue_env.render
        self.close = self.blue_env.close

    def observation_space(self, agent):
        return OBSERVATION_SPACE

    def action_space(self, agent):
        return self.blue_env.action_space

    def state(self):
        return np.array([0, math.nan if self.injector.active_fault == "nan state" else 0])

    def reset(self, seed=None, options=None):
        blue_results = self.blue_env.reset()
        self.agents = [] if self.injector.active_fault == "no agents" else list(self.possible_agents)
        return self._merge_results((np.zeros(2), {}), blue_results)

    def step(self, actions):
        blue_results = self.blue_env.step(actions["blue_0"])
        terminated = blue_results[2]
        if terminated:
            self.agents = []
        return self._merge_results((np.zeros(2), -1.0, terminated, False, {}), blue_results)

    def _merge_results(self, red_results, blue_results):
        results = [{"red_0": red, "blue_0": blue} for red, blue in zip(red_results, blue_results, strict=False)]
        if self.injector.active_fault == "unknown agent":
            self.agents = [*self.agents, "green_0"]
        if self.injector.active_fault == "missing observation":
            del results[0]["blue_0"]
        return results[0] if self.injector.active_fault == "old api" else results


class FaultyScenario(BaseScenario):
    """`FaultyParallelEnv` in VMAS. Env `i` is done after `lengths[i % len(lengths)]` steps, which may be 0."""

    def make_world(self, batch_dim, device, fault=None, method="step", after_steps=0, lengths=(EPISODE_LENGTH,)):
        self.injector = FaultInjector(fault, method, after_steps)
        world = World(batch_dim, device)
        for name in FaultyParallelEnv.possible_agents:
            world.add_agent(Agent(name, collide=False))
        self.step_counts = torch.zeros(batch_dim)
        self.lengths = torch.tensor([lengths[index % len(lengths)] for index in range(batch_dim)])
        return world

    def reset_world_at(self, env_index=None):
        self.injector.begin_call("reset")
        self.step_counts[slice(None) if env_index is None else env_index] = 0

    def post_step(self):
        self.injector.begin_call("step")
        self.step_counts = self.step_counts + 1
        if self.injector.active_fault == "unknown agent":
            self.world.add_agent(Agent(f"green_{self.injector.step_count}", collide=False))

    def observation(self, agent):
        observation = self.injector.get_observation() if agent.name == "blue_0" else [0.0, 0.0]
        return torch.tensor(observation).expand(self.world.batch_dim, -1)

    def reward(self, agent):
        reward = torch.tensor(self.injector.get_reward() if agent.name == "blue_0" else -1.0)
        return reward.expand(self.world.batch_dim, *reward.shape)

    def done(self):
        return self.step_counts >= self.lengths
