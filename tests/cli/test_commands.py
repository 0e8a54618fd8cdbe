"""The commands with valid input, and their help."""

import argparse
import subprocess
import sys

import pytest

import marl
from marl.cli import COMMANDS, add_command_arguments, main, parse_arguments

TRAIN_COMMAND = (
    "train vmas/simple_tag --set num_adversaries=2 --max-steps 5 --frames 1_00 --num-envs 4 --warmup-frames 20 "
    "--buffer-size 200"
)


@pytest.mark.medium
def test_train_applies_per_group_flags_and_evaluate_matches_python(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = "--algo adversary=matd3 agent=iddpg --hidden 8 8 --gamma 0.8 agent=0.5 --layer-norm false"
    main(f"{TRAIN_COMMAND} {flags}".split())
    run = marl.load("runs/simple_tag-matd3-iddpg-0")
    actual = [
        [settings[name] for name in ("algorithm", "gamma", "hidden", "layer_norm")]
        for settings in run.settings["teams"].values()
    ]
    assert actual == [["MATD3", 0.8, [8, 8], False], ["IDDPG", 0.5, [8, 8], False]]
    assert "100 frames, return: adversary" in capsys.readouterr().err

    main(["evaluate", str(run.folder), "--episodes", "30", "--team", "agent=random"])
    expected = marl.evaluate(run.task, {"adversary": run, "agent": "random"}, episodes=30)
    assert capsys.readouterr().out == f"{expected}\n"


@pytest.mark.medium
def test_algo_flag_accepts_fixed_policy(tmp_path, capsys):
    main([*f"{TRAIN_COMMAND} --algo maddpg agent=random".split(), "--out", str(tmp_path)])
    main(["evaluate", str(tmp_path)])
    assert list(marl.load(tmp_path).policies) == ["adversary"]
    assert "100 episodes of 5.0 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command_line", "expected_texts"),
    [
        ("list", ["maddpg", "vmas/simple_tag", "marl/sumo", "gym/CartPole-v1"]),
        ("list iddpg", ["critic_scope       agent"]),
        ("list vmas/balance", ["package_mass"]),
    ],
)
def test_list_prints_names_hyperparameters_and_options(command_line, expected_texts, capsys):
    main(command_line.split())
    output = capsys.readouterr().out
    assert [text for text in expected_texts if text not in output] == []


def test_check_describes_the_task_and_exits_with_zero(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["check", "marl/reach", "--compile", "false", "--episodes", "2"])
    assert "desired_goal" in capsys.readouterr().out


@pytest.mark.medium
@pytest.mark.parametrize(("command", "expected_text"), [([], "evaluate"), (["sweep"], "--shard")])
def test_help_does_not_import_torch(command, expected_text):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "marl", *command, "--help"], capture_output=True, text=True
    )
    assert expected_text in process.stdout
    assert "torch" not in process.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_help_of_every_argument_is_a_sentence(command):
    parser = argparse.ArgumentParser(add_help=False)
    add_command_arguments(parser, command)
    assert [action.dest for action in parser._actions if not (action.help or "").endswith(".")] == []
    assert parser.format_help()


@pytest.mark.parametrize(
    "command_line",
    ["train t", "evaluate t", "record t --out f", "crossplay r", "exploit r --group g", "report r", "check t"],
)
def test_compile_flags_are_consistent_across_commands(command_line):
    default = True if command_line == "check t" else "auto"
    expected = {"": default, "--compile": True, "--compile false": False, "--no-compile": False}
    assert {flags: parse_arguments(f"{command_line} {flags}".split()).compile for flags in expected} == expected


def test_version_flag_prints_version(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert capsys.readouterr().out.startswith("marl")
