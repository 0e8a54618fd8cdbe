"""Multi-agent reinforcement learning on compiled, vectorised simulators."""

import importlib
from typing import Any

# Names load on first use, so that the command line answers before torch is imported.
_HOMES = {
    "marl.errors": ["UsageError", "DivergedError"],
    "marl.envs.task": ["Task"],
    "marl.envs.base": ["Env"],
    "marl.envs.checker": ["check"],
    "marl.envs.pettingzoo_export": ["to_pettingzoo"],
    "marl.models.mlp": ["MLP"],
    "marl.models.policy": ["Policy"],
    "marl.models.critic": ["Critic"],
    "marl.models.exploration": ["AdditiveGaussian", "OrnsteinUhlenbeck", "EpsilonGreedy"],
    "marl.data.replay_buffer": ["Replay"],
    "marl.data.dataset": ["Dataset"],
    "marl.training.dataset_collection": ["record"],
    "marl.algorithms.base": ["Algorithm", "Learner"],
    "marl.algorithms.adam": ["Adam"],
    "marl.algorithms": [
        *("MADDPG", "IDDPG", "MATD3", "MASAC", "ISAC", "MAPPO", "IPPO", "QMIX", "VDN", "IQL"),
        *("DDPG", "TD3", "SAC", "REDQ", "PPO", "DQN"),
        *("TD3BC", "DecisionTransformer", "Dreamer"),
    ],
    "marl.algorithms.ddpg": ["DDPGLoss"],
    "marl.training.train": ["train"],
    "marl.sweeps.runner": ["sweep", "SweepError"],
    "marl.training.self_play": ["SelfPlay"],
    "marl.arena.best_response": ["Exploit", "exploit"],
    "marl.training.runs.run": ["Run", "load"],
    "marl.training.evaluation": ["Evaluation", "evaluate"],
    "marl.arena.payoff_table": ["Table"],
    "marl.reports.tournament.crossplay": ["crossplay"],
    "marl.training.policy_export": ["export"],
    "marl.rendering.open_loop_prediction": ["imagine"],
    "marl.reports.study.report": ["report", "Report"],
    "marl.rendering.render": ["render"],
    "marl.rendering.video": ["Video"],
}
__all__ = [name for names in _HOMES.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'marl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
