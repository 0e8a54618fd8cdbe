"""`marl.check`: runs a task with random actions, describes it and reports invalid values."""

import traceback
from dataclasses import dataclass, field
from pathlib import Path

import torch
from tensordict import TensorDictBase
from torch import Tensor

from marl.accelerate.compiler import raise_compiler_errors
from marl.envs.base import ENDLESS_EPISODE_STEPS, Env
from marl.envs.task import CompileMode, TaskLike, as_task
from marl.errors import UsageError
from marl.rng import RandomStream, SeedStream, derive_seed
from marl.specs import Box, Composite, Key, Leaf
from marl.validation import check_choice, check_number

MAX_NUM_ENVS = 8
MAX_EPISODES = 100_000

_Faults = dict[object, str]
"""Messages by what they concern, such as an agent and a key, so that each problem is reported once."""


@dataclass(repr=False)
class CheckReport:
    """The result of `check`. Print it for a readable summary."""

    task: str
    """The task's name."""
    groups: dict[str, list[str]]
    """The agents of each group."""
    observation_spec: Composite
    """As `Env.observation_spec`."""
    action_spec: Composite
    """As `Env.action_spec`."""
    max_steps: int | None
    """The maximum episode length, if it is known."""
    why_not_compiled: str | None = None
    """The reason why the step ran eagerly, or None if it ran compiled."""
    compiled_parts: list[str] = field(default_factory=list)
    """The parts that ran compiled if the entire step did not."""
    reset: str | None = None
    """The masked reset strategy of a VMAS scenario."""
    lengths: list[int] = field(default_factory=list)
    """The length of each finished episode."""
    returns: dict[str, list[float]] = field(default_factory=dict)
    """Each group's return in each finished episode, as the mean over its agents."""
    faults: list[str] = field(default_factory=list)
    """One message for each problem. For each agent and key, only the first invalid value is reported."""

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.faults

    def __repr__(self) -> str:
        lines = [self.task]
        for group, agents in self.groups.items():
            lines.append(f"group {group}: {', '.join(agents)}")
            for spec in (self.observation_spec, self.action_spec):
                lines += [f"  {'.'.join(key)}: {leaf}" for key, leaf in spec[group].leaves()]
            if returns := self.returns.get(group):
                lines.append(f"  mean return of random actions: {sum(returns) / len(returns):.4g}")
        lines += [f"{'.'.join(key)}: {leaf}" for key, leaf in self.observation_spec.leaves() if key[0] == "state"]
        lines.append(f"horizon: {self.max_steps:,} steps" if self.max_steps else "horizon: unknown")
        if self.lengths:
            lines.append(f"episodes: {len(self.lengths)}, of {min(self.lengths):,} to {max(self.lengths):,} steps")
        if self.reset:
            lines.append(f"reset: {self.reset}")
        lines.append(f"compiled: no, {self.why_not_compiled}" if self.why_not_compiled else "compiled: yes")
        if self.compiled_parts:
            lines.append(f"compiled parts: {', '.join(self.compiled_parts)}")
        lines += [f"fault: {fault}" for fault in self.faults]
        if self.ok:
            lines.append("no faults found")
        return "\n".join(lines)


@raise_compiler_errors
def check(task: TaskLike, episodes: int = 8, seed: int = 0, compile: CompileMode = True) -> CheckReport:
    """Run `task` with random valid actions, and report its spaces and any problems.

    The problems are NaNs, infinities, wrong shapes, values out of bounds, exceptions in `reset` or `step`, and episodes
    that do not end. An exception in the env's constructor is raised instead of reported.

    Args:
        task: A `Task`, or a source that `Task` accepts.
        episodes: The number of episodes to run.
        seed: The seed of the env and of the actions.
        compile: Whether to try to compile the step, so that the report can say whether it compiles.

    Returns:
        A report whose `faults` lists the problems.
    """
    check_number("episodes", episodes, 1, MAX_EPISODES, integer=True)
    check_choice("compile", compile, (True, False, "auto"))
    with as_task(task).make(min(episodes, MAX_NUM_ENVS), seed, compile=False) as env:
        report = CheckReport(
            task=env.name,
            groups=env.groups,
            observation_spec=env.observation_spec,
            action_spec=env.action_spec,
            max_steps=env.max_steps,
        )
        faults: _Faults = {}
        try:
            if compile:
                env.compile()
            with RandomStream(derive_seed(seed, SeedStream.ROLLOUT)):
                _run_random_episodes(env, episodes, report=report, faults=faults)
            report.reset = env.describe_reset()
        except UsageError as error:
            faults["error"] = str(error)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            faults["error"] = f"{Path(frame.filename).name}:{frame.lineno} raised {type(error).__name__}: {error}"
        report.faults = list(faults.values())
        report.why_not_compiled = env.why_not_compiled
        report.compiled_parts = env.compiled_parts
    return report


def _run_random_episodes(env: Env, episodes: int, report: CheckReport, faults: _Faults) -> None:
    """Add the episodes' lengths and returns to `report`, and their invalid values to `faults`."""
    observation_specs = dict(env.observation_spec.leaves())
    reward_specs: dict[Key, Leaf] = {(group, "reward"): Box((len(agents), 1)) for group, agents in env.groups.items()}
    # Each env runs a fixed number of episodes. Taking the first ones to finish would favour short episodes.
    remaining_episodes = torch.tensor([len(range(index, episodes, env.num_envs)) for index in range(env.num_envs)])
    step_counts = torch.zeros_like(remaining_episodes)
    returns = torch.zeros(len(env.groups), env.num_envs)
    step_limit = env.max_steps or ENDLESS_EPISODE_STEPS

    data = env.reset()
    _record_faults(env, data, specs=observation_specs, method="reset", faults=faults)
    while remaining_episodes.any():
        for group in env.groups:
            action_mask = data.get((group, "action_mask"))
            data[group, "action"] = env.action_spec[group, "action"].rand(env.num_envs, mask=action_mask)
        next_data = env.step(data)["next"]
        _record_faults(env, next_data, specs=observation_specs | reward_specs, method="step", faults=faults)
        step_counts += 1
        returns += torch.stack([next_data[key].flatten(1).mean(1) for key in reward_specs])

        done = next_data["terminated"] | next_data["truncated"]
        is_counted = done & (remaining_episodes > 0)
        report.lengths += step_counts[is_counted].tolist()
        for group, episode_returns in zip(env.groups, returns[:, is_counted].tolist(), strict=True):
            report.returns.setdefault(group, []).extend(episode_returns)
        remaining_episodes[is_counted] -= 1
        step_counts[done] = 0
        returns[:, done] = 0.0
        if step_counts.max() >= step_limit:
            faults["endless"] = f"an episode had not ended after {step_limit:,} steps. Give the task a max_steps."
            return

        data = env.reset(done)
        if done.any():
            _record_faults(env, data, specs=observation_specs, method="reset", faults=faults)


def _record_faults(env: Env, data: TensorDictBase, specs: dict[Key, Leaf], method: str, faults: _Faults) -> None:
    """Add to `faults` each agent and key whose value in `data`, the result of `method`, violates `specs`."""
    for key, spec in specs.items():
        value = data[key]
        problem = spec.fault(value)
        if not problem:
            continue
        if key[0] not in env.groups:
            faults.setdefault(key, f"{'.'.join(key)!r} {problem} after a {method}")
            continue
        for agent_index, agent in enumerate(env.groups[key[0]]):
            agent_problem = spec.fault(_isolate_agent(value, spec, agent_index))
            if agent_problem:
                message = f"agent {agent!r}: {'.'.join(key[1:])!r} {agent_problem} after a {method}"
                faults.setdefault((agent, key), message)


def _isolate_agent(value: Tensor, spec: Leaf, agent_index: int) -> Tensor:
    """Return `value`, `[env, agent, ...]`, with valid samples in place of all other agents' entries."""
    if value.shape[1:] != spec.shape:
        return value
    isolated = spec.rand(len(value)).to(value.dtype)
    isolated[:, agent_index] = value[:, agent_index]
    return isolated
