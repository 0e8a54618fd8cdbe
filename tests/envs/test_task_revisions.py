"""Runs that were stored under task revision 1 keep their groups, time limit and wrappers."""

import json

import pytest
from gymnasium import wrappers
from vmas.simulator.core import Agent

import marl
from marl import Task
from marl.cli import main
from tests.support.small_configs import make_small_algorithm
from tests.support.toy_envs import CountingGym
from tests.support.toy_scenarios import Counting

pytestmark = pytest.mark.medium


class Players(Counting):
    """Revision 1 puts its agents in separate groups, and ignores the time limit that `make_world` sets."""

    def make_world(self, batch_dim, device):
        self.max_steps = 4
        world = super().make_world(batch_dim, device, agents=0, lengths=(6,))
        for name in ("player1", "player2"):
            world.add_agent(Agent(name))
        return world


def make_wrapped_env(max_episode_steps=8):
    env = wrappers.TimeLimit(CountingGym(length=100), max_episode_steps)
    return wrappers.NormalizeObservation(wrappers.MaxAndSkipObservation(env, 4))


def train_briefly(task, teams, directory, frames):
    return marl.train(task, teams, frames, out=directory, num_envs=2, yardsticks={}, progress=False)


def write_revision_1_run(task, teams, directory):
    task.revision = 1
    train_briefly(task, teams, directory, frames=24)
    settings = json.loads((directory / "settings.json").read_text())
    del settings["task_revision"]
    (directory / "settings.json").write_text(json.dumps(settings))


@pytest.fixture
def players_directory(tmp_path):
    teams = dict.fromkeys(["player1", "player2"], marl.IPPO())
    write_revision_1_run(Task(f"{__file__}:Players"), teams, tmp_path / "run")
    return tmp_path / "run"


def test_new_run_groups_the_players_unless_they_are_named():
    run = train_briefly(Players, make_small_algorithm(marl.IPPO), directory=None, frames=24)
    assert (list(run.policies), run.metrics[-1]["length"]) == (["player"], 4)
    run = train_briefly(
        Players, {"player1": make_small_algorithm(marl.IPPO), "player2": "random"}, directory=None, frames=24
    )
    assert (list(run.policies), run.metrics[-1]["length"]) == (["player1"], 4)


def test_stored_run_keeps_its_groups_and_time_limit(players_directory):
    task = Task(f"{__file__}:Players")
    for stored_run in (players_directory, marl.load(players_directory)):
        evaluation = marl.evaluate(task, stored_run, episodes=2)
        assert (list(evaluation.returns), evaluation.lengths.tolist()) == (["player1", "player2"], [6, 6])
    assert marl.record(task, players_directory, 1).groups == ["player1", "player2"]
    assert len(marl.render(task, players_directory, size=64)) == 7
    assert "stored" in str(marl.crossplay(task, {"stored": players_directory, "random": "random"}, 2, progress=False))
    run = train_briefly(task, marl.IPPO(), players_directory, frames=48)
    assert (list(run.policies), run.frames, run.metrics[-1]["length"]) == (["player1", "player2"], 48, 6)


def test_commands_keep_the_groups_of_a_stored_run(players_directory, capsys):
    source = f"{__file__}:Players"
    main(["evaluate", str(players_directory), "--task", source, "--episodes", "2"])
    assert "player2: return 6.00" in capsys.readouterr().out
    main(["train", source, "--algo", "ippo", "--frames", "48", "--num-envs", "2", "--out", str(players_directory)])
    assert marl.load(players_directory).frames == 48


def test_stored_run_keeps_its_wrappers_and_frame_skip(tmp_path):
    write_revision_1_run(Task(make_wrapped_env, max_steps=12), make_small_algorithm(marl.PPO), tmp_path)
    task = Task(make_wrapped_env, max_steps=12)
    assert marl.evaluate(task, tmp_path, episodes=1).lengths.tolist() == [3]
    assert train_briefly(task, make_small_algorithm(marl.PPO), tmp_path, frames=48).metrics[-1]["length"] == 3
