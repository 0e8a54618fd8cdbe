"""`marl record`."""

import argparse
from pathlib import Path

from marl.cli.argument_types import parse_group_values
from marl.cli.common_arguments import (
    add_deterministic_flags,
    add_episodes_flag,
    add_list_flag,
    add_overwrite_flag,
    add_simulation_flags,
)
from marl.cli.output import print_escaped
from marl.cli.task_arguments import add_task_and_team_arguments, make_task_and_teams
from marl.training.dataset_collection import DEFAULT_SEED, record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task_and_team_arguments(parser)
    parser.add_argument(
        "--out", type=Path, default="dataset.safetensors", help="The file to write (default: dataset.safetensors)."
    )
    add_overwrite_flag(parser)
    add_episodes_flag(parser, default=100, purpose="to record")
    add_list_flag(
        parser,
        "--noise",
        metavar="[GROUP=]NOISE",
        help="Exploration noise from 0 to 1 (default: 0). For continuous actions it is the standard deviation, in "
        "units of half the action range. For discrete actions it is the probability of a random action.",
    )
    add_deterministic_flags(parser)
    add_simulation_flags(parser, default_seed=DEFAULT_SEED)


def run_command(arguments: argparse.Namespace) -> None:
    task, teams = make_task_and_teams(arguments)
    dataset = record(
        task,
        teams,
        episodes=arguments.episodes,
        out=arguments.out,
        seed=arguments.seed,
        deterministic=arguments.deterministic,
        noise=parse_group_values(arguments.noise, teams),
        overwrite=arguments.overwrite,
        device=arguments.device,
        compile=arguments.compile,
    )
    print_escaped(f"{dataset}\nThe dataset is in {arguments.out}")
