"""`marl render`."""

import argparse
from pathlib import Path

from marl.cli.argument_types import parse_int
from marl.cli.common_arguments import add_deterministic_flags, add_episodes_flag, add_overwrite_flag, add_seed_flag
from marl.cli.output import print_escaped
from marl.cli.task_arguments import add_task_and_team_arguments, make_task_and_teams
from marl.rendering.render import DEFAULT_SIZE, render


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_task_and_team_arguments(parser)
    parser.add_argument(
        "--out", type=Path, default="video.gif", help="The .gif or .mp4 file to write (default: video.gif)."
    )
    add_overwrite_flag(parser)
    add_episodes_flag(parser, default=1, purpose="to render in sequence")
    add_seed_flag(parser)
    add_deterministic_flags(parser)
    parser.add_argument("--fps", type=float, help="The frame rate, in steps per second (default: the env's, or 20).")
    parser.add_argument(
        "--size",
        type=parse_int,
        default=DEFAULT_SIZE,
        help=f"The length of the image's longer side, in pixels (default: {DEFAULT_SIZE}).",
    )
    parser.add_argument("--no-caption", action="store_true", help="Omit the caption with the step and the returns.")


def run_command(arguments: argparse.Namespace) -> None:
    task, teams = make_task_and_teams(arguments)
    video = render(
        task,
        teams,
        arguments.out,
        episodes=arguments.episodes,
        seed=arguments.seed,
        deterministic=arguments.deterministic,
        fps=arguments.fps,
        size=arguments.size,
        caption=not arguments.no_caption,
        overwrite=arguments.overwrite,
    )
    if video.evaluation.action_mode is not None:
        print_escaped(f"Policy actions: {video.evaluation.action_mode}")
    print_escaped(video.path)
