"""`marl train --seeds`."""

from pathlib import Path

import pytest

import marl
from marl.cli import main


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seeds 0-3 2", "seeds has the duplicate 2"),
        ("--seeds 3-1", "the range '3-1' is empty"),
        ("--seeds 1,,2", "--seeds: expected seeds or ranges"),
        ("--seeds -1", "--seeds: expected seeds or ranges"),
        ("--seeds", "--seeds: expected at least one argument"),
        ("--seeds 0-99999999999", "seeds has more than 10,000"),
        ("--seeds 4294967296", "Each of seeds must be"),
        ("--seeds 0-3 --seed 0", "--seed and --seeds exclude each other"),
    ],
)
def test_invalid_seeds_exit_with_two(flags, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main(["train", "vmas/simple", *flags.split()])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_ranges_are_inclusive_and_a_failed_run_exits_with_one(monkeypatch, capsys):
    def train_population(task, algorithm, seeds, out, **options):
        assert out == Path("runs/simple-mappo")
        errors = {seed: marl.DivergedError() if seed > 2 else None for seed in seeds}
        assert list(errors) == [0, 1, 2, 9, 4, 5]
        return [marl.Run({}, [], {"seed": seed}, folder=None, frames=0, error=error) for seed, error in errors.items()]

    monkeypatch.setattr("marl.cli.train.train_population", train_population)
    with pytest.raises(SystemExit, match="1"):
        main(["train", "vmas/simple", "--algo", "mappo", "--seeds", "0-2,9", "4-5"])
    assert "3 of 6 runs failed, with the seeds 9, 4, 5" in capsys.readouterr().err
