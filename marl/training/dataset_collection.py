"""`record`, which collects an offline dataset of complete episodes."""

from collections.abc import Mapping
from pathlib import Path

import torch
from tensordict import TensorDictBase

from marl.accelerate.compiler import raise_compiler_errors
from marl.data.d4rl import Columns
from marl.data.dataset import Dataset, check_destination, get_column_specs
from marl.data.replay_buffer import TERMINATED, TRUNCATED
from marl.envs.base import Env
from marl.envs.task import CompileMode, TaskLike
from marl.models.exploration import make_exploration_modules
from marl.specs import Box
from marl.training.actors import Actor, Teams, expand_to_groups
from marl.training.evaluation import describe_actors, make_actors, open_rounds
from marl.training.rollout import run_round
from marl.training.task_preparation import prepare_evaluation_task
from marl.validation import check_memory, check_number

MAX_RECORDING_ENVS = 512
"""Limits memory use, since all steps of a batch are kept until its longest episode ends."""
DEFAULT_SEED = 1_000_000
"""Differs from that of `evaluate`, so that an offline policy is not evaluated on its dataset's initial states."""


@raise_compiler_errors
def record(
    task: TaskLike,
    teams: Teams,
    episodes: int = 100,
    out: str | Path | None = None,
    seed: int = DEFAULT_SEED,
    *,
    deterministic: bool | None = None,
    noise: float | Mapping[str, float] = 0.0,
    overwrite: bool = False,
    num_envs: int | None = None,
    device: torch.device | str = "cpu",
    compile: CompileMode = "auto",
) -> Dataset:
    """Run complete episodes, and return the transitions of all groups as an offline dataset.

    Args:
        task: A `Task`, or anything that `Task` accepts as its source.
        teams: The behaviour policies, as in `evaluate`. Exploration modules inside a team stay active.
        episodes: The exact number of episodes.
        out: A `.safetensors` file to write. Without one, nothing is written.
        seed: The initial states equal those of `evaluate` with this seed, so evaluate an offline policy with another.
        deterministic: As in `evaluate`.
        noise: Extra exploration for all groups, or `{group: noise}` for some. For continuous actions it is the
            standard deviation of Gaussian noise, as a fraction of half the action range. For discrete actions it is
            the epsilon of epsilon-greedy exploration.
        overwrite: Whether `out` may replace an existing file.
        num_envs: The number of episodes to run in parallel. By default it depends on the task.
        device: The device of the envs and policies. The dataset is on the CPU.
        compile: Whether to compile the simulator, as in `evaluate`.

    Returns:
        The dataset, with its episodes in order.

    Raises:
        UsageError: If an argument is invalid, or the dataset would not fit in memory.
    """
    if out is not None:
        check_destination(out, overwrite)
    task = prepare_evaluation_task(task, teams)
    columns_by_round: list[Columns] = []
    with open_rounds(
        task, episodes, seed, num_envs=num_envs, device=device, compile=compile, max_envs=MAX_RECORDING_ENVS
    ) as rounds:
        first_env = rounds.first_env
        actors = make_actors(rounds.task, teams, first_env, deterministic=deterministic, explore=True)
        actors += _make_noise_modules(first_env, noise)
        for round_index, env in enumerate(rounds):
            episode_count = min(env.num_envs, episodes - round_index * env.num_envs)
            columns_by_round.append(_record_round(env, actors, episode_count))
            if round_index == 0:  # The size of an episode is known only now.
                bytes_per_episode = sum(column.nbytes for column in columns_by_round[0].values()) / episode_count
                # Concatenating the rounds needs a second copy.
                required_bytes = 2 * bytes_per_episode * episodes
                check_memory(f"A recording of {episodes:,} episodes", required_bytes, "Record fewer at a time.")
    keys = list(columns_by_round[0])
    columns = {key: torch.cat([round_columns.pop(key) for round_columns in columns_by_round]) for key in keys}
    dataset = Dataset(columns, list(first_env.groups), f"The recording of {first_env.name}")
    dataset.action_mode = describe_actors(actors)
    if out is not None:
        dataset.save(out, overwrite)
    return dataset


def _make_noise_modules(env: Env, noise: float | Mapping[str, float]) -> list[Actor]:
    if isinstance(noise, Mapping):
        noise = dict.fromkeys(env.groups, 0.0) | dict(noise)
    modules: list[Actor] = []
    for group, scale in expand_to_groups(noise, env).items():
        check_number("noise", scale, low=0, high=1)
        if scale:
            modules += make_exploration_modules(env.action_spec, group, sigma=(scale, scale), epsilon=(scale, scale))
    return modules


def _record_round(env: Env, actors: list[Actor], episode_count: int) -> Columns:
    """Record one episode in each of the first `episode_count` envs."""
    steps: list[TensorDictBase] = []
    # `steps.append` acts as a last actor. `env.step` then adds "next" to the same TensorDict in place.
    run_round(env, [*actors, steps.append])
    done = torch.stack([step[TERMINATED] | step[TRUNCATED] for step in steps], dim=1)[:episode_count]
    # [env, step]: true up to and including the first done.
    is_first_episode = done.cumsum(1) == done
    columns = {}
    for key, spec in get_column_specs(env).items():
        column = torch.stack([step[key][:episode_count] for step in steps], dim=1)[is_first_episode]
        if key[1:2] == ("action",) and isinstance(spec, Box):
            column = spec.clamp(column)  # The env clips actions to their bounds, so this is what it executed.
        columns[key] = column.to("cpu", spec.dtype)
    return columns
