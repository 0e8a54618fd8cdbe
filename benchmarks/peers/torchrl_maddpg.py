# /// script
# requires-python = "==3.14.*"
# dependencies = ["torchrl==0.15.1", "vmas==1.5.2"]
# ///
"""Train MADDPG with TorchRL on the JSON workload in the first argument, and print each iteration's end time."""

import json
import sys
import time
from types import SimpleNamespace

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import collectors, data, envs, modules, objectives


class QNetwork(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, observation, action):
        return self.network(torch.cat([observation, action], -1))


class GroupLearner:
    def __init__(self, env, group, workload):
        self.group = group
        self.workload = workload
        observation_key = (group, "observation")
        action_key = (group, "action")
        action_spec = env.full_action_spec_unbatched[action_key]
        agent_count, action_size = action_spec.shape
        observation_size = env.observation_spec[observation_key].shape[-1]
        network_options = {
            "n_agents": agent_count,
            "share_params": workload.share_parameters,
            "num_cells": workload.hidden,
            "device": workload.device,
        }
        actor_network = modules.MultiAgentMLP(observation_size, action_size, centralized=False, **network_options)
        critic_network = modules.MultiAgentMLP(observation_size + action_size, 1, centralized=True, **network_options)
        policy = TensorDictModule(torch.nn.Sequential(actor_network, torch.nn.Tanh()), [observation_key], [action_key])
        self.noise = modules.AdditiveGaussianModule(
            action_spec,
            sigma_init=workload.sigma_init,
            sigma_end=workload.sigma_end,
            annealing_num_steps=workload.iterations * workload.frames // 2,
            action_key=action_key,
            device=workload.device,
        )
        self.exploration_policy = TensorDictSequential(policy, self.noise)

        value_key = (group, "state_action_value")
        critic = TensorDictModule(QNetwork(critic_network), [observation_key, action_key], [value_key])
        loss = objectives.DDPGLoss(policy, critic, delay_value=True)
        loss.set_keys(**{name: (group, name) for name in ("state_action_value", "reward", "done", "terminated")})
        loss.make_value_estimator(gamma=workload.gamma)
        self.target_updater = objectives.SoftUpdate(loss, tau=workload.tau)
        self.parameter_groups = [
            {"params": list(parameters.values(include_nested=True, leaves_only=True))}
            for parameters in (loss.actor_network_params, loss.value_network_params)
        ]
        self.optimizer = torch.optim.Adam(self.parameter_groups, lr=workload.lr, fused=True)
        self.loss = torch.compile(loss) if workload.compile else loss
        storage = data.LazyTensorStorage(workload.buffer_size, device=workload.device)
        self.replay_buffer = data.ReplayBuffer(storage=storage, batch_size=workload.batch_size)

    def learn(self, rollout):
        next_data = rollout["next", self.group]
        for flag in ("done", "terminated"):
            next_data[flag] = rollout["next", flag][..., None].expand_as(next_data["reward"])
        self.replay_buffer.extend(rollout.select(self.group, ("next", self.group)).flatten())
        for _ in range(self.workload.updates):
            losses = self.loss(self.replay_buffer.sample())
            self.optimizer.zero_grad()
            (losses["loss_value"] + losses["loss_actor"]).backward()
            for parameter_group in self.parameter_groups:
                torch.nn.utils.clip_grad_norm_(parameter_group["params"], self.workload.max_grad_norm)
            self.optimizer.step()
            self.target_updater.step()
        self.noise.step(self.workload.frames)


def train(workload):
    env = envs.VmasEnv(
        workload.scenario,
        num_envs=workload.num_envs,
        max_steps=workload.max_steps,
        seed=0,
        device=workload.device,
        **workload.scenario_options,
    )
    learners = [GroupLearner(env, group, workload) for group in env.group_map]
    collector = collectors.Collector(
        env,
        TensorDictSequential(*(learner.exploration_policy for learner in learners)),
        frames_per_batch=workload.frames,
        total_frames=workload.iterations * workload.frames,
    )
    timestamps = []
    for rollout in collector:
        for learner in learners:
            learner.learn(rollout)
        timestamps.append(time.perf_counter())
    return timestamps


if __name__ == "__main__":
    print(json.dumps(train(SimpleNamespace(**json.loads(sys.argv[1])))))
