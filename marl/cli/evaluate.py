"""`marl evaluate`."""

import argparse

from marl.cli.common_arguments import add_deterministic_flags, add_episodes_flag, add_simulation_flags
from marl.cli.output import print_escaped
from marl.cli.task_arguments import add_task_and_team_arguments, make_task_and_teams
from marl.training.evaluation import evaluate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task_and_team_arguments(parser)
    add_episodes_flag(parser, default=100, purpose="to evaluate")
    add_deterministic_flags(parser)
    add_simulation_flags(parser)


def run_command(arguments: argparse.Namespace) -> None:
    task, teams = make_task_and_teams(arguments)
    evaluation = evaluate(
        task,
        teams,
        episodes=arguments.episodes,
        seed=arguments.seed,
        deterministic=arguments.deterministic,
        device=arguments.device,
        compile=arguments.compile,
    )
    print_escaped(evaluation)
