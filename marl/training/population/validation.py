"""Checks the arguments of `train_population` and the existing runs, before anything is written."""

import itertools
import reprlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from marl import serialization
from marl.data.dataset import Dataset
from marl.envs.task import TaskLike
from marl.errors import UsageError, make_unknown_name_error
from marl.rng import MAX_SEED
from marl.training.arguments import resolve_output_directory
from marl.training.config_parsing import MAX_RUNS
from marl.training.population.capacity import MemberProfile, profile_member
from marl.training.population.member import TRAIN_DEFAULTS, Member
from marl.training.runs.layout import SETTINGS_FILE, STUDY_FILE
from marl.training.runs.outcome import get_failure_path
from marl.training.runs.run_directory import check_run_directory
from marl.training.task_preparation import prepare_training_task
from marl.validation import check_choice, check_number, check_path_within


def create_members(task: TaskLike, algorithm: Any, seeds: Any, out: object, options: Mapping[str, Any]) -> list[Member]:
    """Validate the arguments of `train_population`, and return its members, ordered by algorithm and then by seed.

    No member is compiled yet, since that is decided for each group of compatible members.
    """
    if "seed" in options:
        raise UsageError("train_population takes seeds, such as seeds=range(8), and no seed.")
    for name in options:
        if name not in TRAIN_DEFAULTS:
            raise make_unknown_name_error("train_population", "option", name, TRAIN_DEFAULTS.keys() - {"seed"})
    options = TRAIN_DEFAULTS | dict(options)
    check_choice("compile", options["compile"], (True, False, "auto"))
    seed_list = _check_seeds(seeds)
    has_algorithm_list = isinstance(algorithm, list | tuple)
    algorithms = algorithm if has_algorithm_list else [algorithm]
    if not algorithms:
        raise UsageError("algorithm is an empty list. Pass at least one algorithm, such as [MAPPO()].")
    run_count = len(algorithms) * len(seed_list)
    if run_count > MAX_RUNS:
        raise UsageError(f"The population has {run_count:,} runs, and the limit is {MAX_RUNS:,}. Use fewer seeds.")
    callbacks = _check_callbacks(options["callback"], run_count)
    directory = _check_output_directory(out)

    # Members share the task object and the dataset, so that the task is probed and the dataset is read once.
    task = prepare_training_task(task, algorithms, out=None, num_envs=options["num_envs"], workers=options["workers"])
    if options["dataset"] is not None:
        options["dataset"] = Dataset.load(options["dataset"])
    members = []
    for index, (algorithm_index, seed) in enumerate(itertools.product(range(len(algorithms)), seed_list)):
        name = f"{algorithm_index}/seed-{seed}" if has_algorithm_list else f"seed-{seed}"
        run_directory = None
        if directory is not None:
            run_directory = check_path_within(directory / name, directory)
            check_path_within(get_failure_path(run_directory), directory)
        values = {"task": task, "algorithm": algorithms[algorithm_index], "seed": seed, "out": run_directory}
        values |= {"callback": callbacks[index], "compile": False}
        members.append(Member.from_train_arguments(index, name, options | values))
    return members


def _check_seeds(seeds: Any) -> list[int]:
    if isinstance(seeds, str | bytes | Mapping) or not isinstance(seeds, Iterable) or getattr(seeds, "ndim", 1) != 1:
        raise UsageError(f"seeds must be a list of integers, such as range(8) or [3, 5], not {reprlib.repr(seeds)}.")
    seeds = seeds.tolist() if hasattr(seeds, "tolist") else seeds
    seed_list = [serialization.to_builtin(seed) for seed in itertools.islice(seeds, MAX_RUNS + 1)]
    if not seed_list:
        raise UsageError("seeds is empty. Pass at least one seed, such as range(8).")
    if len(seed_list) > MAX_RUNS:
        raise UsageError(f"seeds has more than {MAX_RUNS:,} entries, which is the limit.")
    for seed in seed_list:
        check_number("Each of seeds", seed, low=0, high=MAX_SEED, integer=True)
    ((seed, count),) = Counter(seed_list).most_common(1)
    if count > 1:
        raise UsageError(f"seeds has the duplicate {seed}. List each seed once.")
    return seed_list


def _check_callbacks(callback: object, run_count: int) -> Sequence[object]:
    if not isinstance(callback, list | tuple):
        return [callback] * run_count
    if len(callback) != run_count:
        raise UsageError(
            f"callback has {len(callback)} entries, and the population has {run_count} runs. Pass one each."
        )
    return callback


def _check_output_directory(out: object) -> Path | None:
    directory = resolve_output_directory(out)
    if directory is None:
        return None
    if directory.is_file():
        raise UsageError(f"out must be a directory, but {directory} is a file. Choose another out.")
    if (directory / SETTINGS_FILE).exists():
        raise UsageError(
            f"{directory} holds a single run, and a population needs its own directory. Choose another out."
        )
    if (directory / STUDY_FILE).exists():
        raise UsageError(f"{directory} holds a sweep, and a population needs its own directory. Choose another out.")
    return directory


def profile_members(members: Sequence[Member]) -> list[MemberProfile]:
    """Return the profile of each member, normally from one dry run for all seeds of an algorithm.

    Raises:
        UsageError: If a member is invalid, or differs from the existing run in its directory.
    """
    profiles_by_algorithm: dict[int, MemberProfile] = {}
    profiles = []
    for member in members:
        arguments = member.arguments
        profile = profiles_by_algorithm.get(id(arguments.algorithm))
        if profile is not None and arguments.out is not None:
            settings = profile.untrained_run.settings | {"seed": arguments.seed}
            try:
                check_run_directory(arguments.out, settings, arguments.allow_code_changes)
            except UsageError:
                profile = None  # A run from another release has its own task revision and groups.
        profile = profile or profile_member(member)
        profiles_by_algorithm.setdefault(id(arguments.algorithm), profile)
        profiles.append(profile)
    return profiles
