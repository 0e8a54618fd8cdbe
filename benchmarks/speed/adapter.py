"""The PettingZoo adapter, compared with a plain loop over the same mpe2 envs. Both include resets."""

import mpe2  # noqa: F401  (registers the envs)
import pettingzoo

import marl
from benchmarks.timing import time_interleaved

EPISODE_LENGTH = 25


def make_plain_episode(name, num_envs):
    envs = [pettingzoo.make("parallel", f"mpe/{name}") for _ in range(num_envs)]
    actions = {agent: int(envs[0].action_space(agent).sample()) for agent in envs[0].possible_agents}
    for env in envs:
        env.reset(seed=0)

    def run_episode():
        for _ in range(EPISODE_LENGTH):
            for env in envs:
                env.step(actions)
                if not env.agents:
                    env.reset()

    return run_episode


def make_adapter_episode(name, num_envs):
    env = marl.Task(f"pettingzoo/mpe/{name}").make(num_envs)
    actions = env.action_spec.rand(num_envs)
    env.reset()

    def run_episode():
        data = env.observe()
        for _ in range(EPISODE_LENGTH):
            next_data = env.step(data.update(actions))["next"]
            data = env.reset(next_data["terminated"] | next_data["truncated"])

    return run_episode


def measure_adapter_overhead(options):
    yield "Task", "Envs", "Plain loop, µs per frame", "Adapter, µs per frame"
    for name in options.only or ["simple_spread_v4"]:
        for num_envs in (1, 8, 64):
            durations = time_interleaved(make_plain_episode(name, num_envs), make_adapter_episode(name, num_envs))
            yield name, num_envs, *(f"{seconds / (EPISODE_LENGTH * num_envs) * 1e6:.0f}" for seconds in durations)
