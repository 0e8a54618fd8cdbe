"""`evaluate` and `crossplay` on simple_tag, compared with a loop over unmodified VMAS."""

from functools import partial

import torch
import vmas

import marl
from benchmarks.tables import format_number
from benchmarks.timing import time_calls

SCENARIO_OPTIONS = {"num_adversaries": 2}
MAX_STEPS = 100
TAG_TASK = marl.Task("vmas/simple_tag", max_steps=MAX_STEPS, **SCENARIO_OPTIONS)
PAIRING_EPISODES = 200
ENTRANT_COUNT = 10


def make_untrained_policies(seed=0):
    env = TAG_TASK.make(compile=False)
    torch.manual_seed(seed)
    return {
        group: marl.Policy(group, env.observation_spec[group, "observation"], env.action_spec[group, "action"])
        for group in env.groups
    }


@torch.no_grad()
def evaluate_in_vmas(env, policies):
    observations = env.reset()
    returns = torch.zeros(len(observations), env.num_envs)
    for _ in range(MAX_STEPS):
        chaser_actions = policies["adversary"].act(torch.stack(observations[:2], 1))
        evader_actions = policies["agent"].act(torch.stack(observations[2:], 1))
        observations, rewards, _, _ = env.step([*chaser_actions.unbind(1), *evader_actions.unbind(1)])
        returns += torch.stack(rewards)
    return returns


def time_second_call(function):
    """The first call fills the compile cache."""
    function()
    return time_calls(function)


def time_vmas_loop(episodes):
    env = vmas.make_env("simple_tag", num_envs=episodes, max_steps=MAX_STEPS, seed=0, **SCENARIO_OPTIONS)
    return time_second_call(partial(evaluate_in_vmas, env, make_untrained_policies()))


def format_row(label, seconds, vmas_seconds):
    return label, format_number(seconds), format_number(vmas_seconds), f"{vmas_seconds / seconds:.1f}x"


def measure_evaluation(options):
    yield "Call", "marl, s", "VMAS loop, s", "Speedup"
    seconds = time_second_call(partial(marl.evaluate, TAG_TASK, make_untrained_policies(), episodes=1000))
    yield format_row("`evaluate`, 1,000 episodes", seconds, time_vmas_loop(1000))

    entrants = {f"seed-{seed}": make_untrained_policies(seed) for seed in range(ENTRANT_COUNT)}
    seconds = time_second_call(partial(marl.crossplay, TAG_TASK, entrants, episodes=PAIRING_EPISODES, progress=False))
    label = f"`crossplay`, {ENTRANT_COUNT} x {ENTRANT_COUNT} pairings of {PAIRING_EPISODES} episodes"
    yield format_row(label, seconds, ENTRANT_COUNT**2 * time_vmas_loop(PAIRING_EPISODES))
