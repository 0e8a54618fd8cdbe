"""`marl check`."""

import argparse
import sys

from marl.cli.common_arguments import add_compile_flags, add_episodes_flag, add_seed_flag, add_task_option_flags
from marl.cli.output import print_escaped
from marl.cli.task_arguments import make_task
from marl.envs.checker import check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", help="The task, such as vmas/balance or my_file.py:Name.")
    add_task_option_flags(parser)
    add_episodes_flag(parser, default=8, purpose="to run with random actions")
    add_seed_flag(parser)
    add_compile_flags(parser, default=True, help="Whether to check that the task compiles (default: true).")


def run_command(arguments: argparse.Namespace) -> None:
    task = make_task(arguments, arguments.task)
    report = check(task, episodes=arguments.episodes, seed=arguments.seed, compile=arguments.compile)
    print_escaped(report)
    sys.exit(0 if report.ok else 1)
