"""The command-line workflow for a user's scenario file: train, resume, cross-play and render."""

import shutil
from pathlib import Path

import vmas

import marl
from marl.cli import main
from marl.training.trainer import Trainer
from tests.support.my_tag import Scenario
from tests.support.paths import SUPPORT_DIRECTORY

NUM_ENVS = 32
MAX_STEPS = 10


def compute_reference_level(step_count):
    """Return the curriculum's level after `step_count` steps in plain VMAS, with one `reset_at` per finished env."""
    env = vmas.make_env(Scenario(), NUM_ENVS, max_steps=MAX_STEPS, episodes_per_level=20)
    for _ in range(step_count):
        _, _, done, _ = env.step(env.get_random_actions())
        for index in done.nonzero().flatten().tolist():
            env.reset_at(index)
    return env.scenario.level


def check_workflow(directory, device, monkeypatch):
    """Train, resume, cross-play and render `my_tag.py` in `directory`."""
    shutil.copy(SUPPORT_DIRECTORY / "my_tag.py", directory)
    monkeypatch.chdir(directory)
    trainer_of_each_step = []
    finish_iteration = Trainer.finish_iteration

    def record_steps(trainer, step_count):
        trainer_of_each_step.extend([trainer] * step_count)
        finish_iteration(trainer, step_count)

    monkeypatch.setattr(Trainer, "finish_iteration", record_steps)
    task = f"my_tag.py:Scenario --max-steps {MAX_STEPS} --set episodes_per_level=20"
    flags = "--hidden 16 --batch-size 32 --warmup-frames 64 --yardsticks"
    for step_count in (35, 70):
        frames = step_count * NUM_ENVS
        main(f"train {task} --frames {frames} --num-envs {NUM_ENVS} --device {device} --compile {flags}".split())
        trainer = trainer_of_each_step[-1]
        assert trainer._collector.function.compiled
        assert all(learner.updates[True].compiled for learner in trainer.learners.values())
        assert trainer.env.scenario.level == compute_reference_level(step_count) > 0
    assert len(trainer_of_each_step) == 70  # The second command resumed, and did not repeat the first 35 steps.

    (run_directory,) = Path("runs").iterdir()
    assert marl.load(run_directory).frames == 70 * NUM_ENVS
    main(f"crossplay {run_directory} random --task {task} --episodes 8 --device {device} --out tournament".split())
    main(f"render {run_directory} --task {task} --size 64 --out tag.gif".split())
    assert Path("tournament/tournament.html").stat().st_size > 1000
    assert Path("tag.gif").read_bytes().startswith(b"GIF")
