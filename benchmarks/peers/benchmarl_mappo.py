# /// script
# requires-python = "==3.14.*"
# dependencies = ["benchmarl==1.5.2", "vmas==1.5.2"]
# [tool.uv]
# override-dependencies = ["av"]  # The version that BenchMARL pins has no Python 3.14 build.
# ///
"""Train MAPPO with BenchMARL on the JSON workload in the first argument, and print each iteration's end time."""

import json
import sys
import tempfile
import time
from types import SimpleNamespace

from benchmarl import algorithms, environments, experiment, models


class IterationTimer(experiment.Callback):
    def __init__(self):
        super().__init__()
        self.timestamps = [time.perf_counter()]

    def on_train_end(self, *_):
        self.timestamps.append(time.perf_counter())


def train(workload):
    config = experiment.ExperimentConfig.get_from_yaml()
    vars(config).update(
        gamma=workload.gamma,
        lr=workload.lr,
        clip_grad_val=workload.max_grad_norm,
        max_n_frames=workload.iterations * workload.frames,
        on_policy_collected_frames_per_batch=workload.frames,
        on_policy_n_envs_per_worker=workload.num_envs,
        on_policy_n_minibatch_iters=workload.epochs,
        on_policy_minibatch_size=workload.batch_size,
        sampling_device=workload.device,
        train_device=workload.device,
        buffer_device=workload.device,
        evaluation=False,
        render=False,
        loggers=[],
        create_json=False,
    )
    task = environments.VmasTask.BALANCE.get_from_yaml()
    mappo = algorithms.MappoConfig.get_from_yaml()
    model = models.MlpConfig.get_from_yaml()
    # The workload must equal the BenchMARL defaults that are not set above.
    assert (task.config["n_agents"], task.config["max_steps"]) == (workload.n_agents, workload.max_steps)
    assert (mappo.lmbda, mappo.clip_epsilon) == (workload.gae_lambda, workload.clip)
    assert list(model.num_cells) == workload.hidden
    with tempfile.TemporaryDirectory() as config.save_folder:
        run = experiment.Experiment(task=task, algorithm_config=mappo, model_config=model, seed=0, config=config)
        timer = IterationTimer()
        run.callbacks.append(timer)  # Added after construction, because BenchMARL pickles the initial callbacks.
        run.run()
    return timer.timestamps


if __name__ == "__main__":
    print(json.dumps(train(SimpleNamespace(**json.loads(sys.argv[1])))))
