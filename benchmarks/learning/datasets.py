"""A mixed-quality offline dataset for VMAS navigation."""

import torch

import marl

EPISODES_PER_POLICY = 300
ACTION_NOISE = 0.3
LIDAR_RAY_COUNT = 12


def steer_to_goal(observation, bias=0.0):
    """Steer to a point `bias` to the right of the goal, and away from whatever the lidar detects."""
    velocity = observation[..., 2:4]
    goal_offset = observation[..., 4:6]
    proximity = observation[..., 6:]
    avoidance_angles = torch.arange(LIDAR_RAY_COUNT) * torch.pi / 6 + 0.75 * torch.pi
    avoidance = proximity @ torch.stack([avoidance_angles.cos(), avoidance_angles.sin()], -1)
    return (3 * (torch.tensor([bias, 0.0]) - goal_offset)).clamp(-0.7, 0.7) - velocity + 4 * avoidance


def steer_past_goal(observation):
    return steer_to_goal(observation, bias=1.0)


def record_mixed_dataset(task):
    """Record equally many episodes from a good controller, a biased controller and a random policy."""
    behaviour_policies = [(steer_to_goal, ACTION_NOISE), (steer_past_goal, ACTION_NOISE), ("random", 0)]
    datasets = [
        marl.record(task, policy, episodes=EPISODES_PER_POLICY, seed=100 + index, noise=noise)
        for index, (policy, noise) in enumerate(behaviour_policies)
    ]
    return marl.Dataset.load(datasets)
