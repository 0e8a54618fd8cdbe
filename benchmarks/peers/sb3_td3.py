# /// script
# requires-python = "==3.14.*"
# dependencies = ["stable-baselines3", "sbx-rl"]
# ///
"""Train TD3 with SB3 or SBX on the JSON workload in the first argument, and print each iteration's end time."""

import importlib
import json
import sys
import time
from types import SimpleNamespace

import numpy as np
from stable_baselines3.common.noise import NormalActionNoise


def train(workload):
    model = importlib.import_module(workload.module).TD3(
        "MlpPolicy",
        "Pendulum-v1",
        gamma=workload.gamma,
        learning_rate=workload.lr,
        tau=workload.tau,
        batch_size=workload.batch_size,
        learning_starts=workload.warmup_frames,
        train_freq=1,
        gradient_steps=1,
        policy_delay=2,
        policy_kwargs={"net_arch": workload.hidden},
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, workload.sigma)),
        device=workload.device,
    )
    timestamps = []
    for _ in range(workload.iterations):
        model.learn(workload.frames, reset_num_timesteps=False)
        timestamps.append(time.perf_counter())
    return timestamps


if __name__ == "__main__":
    print(json.dumps(train(SimpleNamespace(**json.loads(sys.argv[1])))))
