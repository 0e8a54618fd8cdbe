"""Trains each experiment on several seeds, and evaluates it in the uncompiled simulator.

The runs are not timed, so they execute in parallel, with one thread each.
"""

import dataclasses
import logging
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Literal

import torch

import marl
from benchmarks.learning.datasets import record_mixed_dataset
from benchmarks.learning.envs import BitFlipping, Catch
from benchmarks.tables import format_number
from marl.training.evaluation import compute_outcome_rates

EVALUATION_SEED = 1000
EVALUATION_EPISODES = 200

NAVIGATION = marl.Task("vmas/navigation", n_agents=3, shared_rew=False)
DISCRETE_NAVIGATION = marl.Task("vmas/navigation", n_agents=3, shared_rew=False, continuous_actions=False)
PENDULUM = marl.Task("gym/Pendulum-v1")
CARTPOLE = marl.Task("gym/CartPole-v1")
REACH = marl.Task("marl/reach", n_agents=2)
BALANCE = marl.Task("vmas/balance", n_agents=4)


@dataclasses.dataclass(frozen=True)
class Experiment:
    task: marl.Task
    algorithm: marl.Algorithm
    frames: int
    metric: Literal["return", "solved", "success_rate", "win_rate"] = "return"
    """`solved` is the fraction of episodes that terminate. The other rates come from the task's info."""
    scored_group: str | None = None
    """In a competitive task, the group that is evaluated. Its opponents are then random."""


def describe_algorithm(algorithm):
    """Name the algorithm, with each hyperparameter that is not a default."""
    defaults = vars(type(algorithm)())
    changes = [f"`{name}={value!r}`" for name, value in vars(algorithm).items() if value != defaults[name]]
    return ", ".join([type(algorithm).__name__, *changes])


def compute_score(experiment, policy_source):
    with experiment.task.make(compile=False) as env:
        groups = list(env.groups)
    group = experiment.scored_group or groups[0]
    if experiment.scored_group:
        policy_source = dict.fromkeys(groups, "random") | {group: policy_source}
    result = marl.evaluate(
        experiment.task, policy_source, episodes=EVALUATION_EPISODES, seed=EVALUATION_SEED, compile=False
    )
    match experiment.metric:
        case "return":
            return format_number(result.returns[group].mean().item())
        case "solved":
            return f"{result.terminated.float().mean():.0%}"
        case _:
            return f"{compute_outcome_rates(result.info[group])[experiment.metric].mean():.0%}"


def train_and_score(experiment, seed, device):
    options = {}
    if experiment.algorithm.needs_dataset:
        options = {"dataset": record_mixed_dataset(experiment.task), "log_episodes": 0}
    run = marl.train(
        experiment.task,
        experiment.algorithm,
        frames=experiment.frames,
        seed=seed,
        device=device,
        compile=True,
        yardsticks={},
        progress=False,
        **options,
    )
    return compute_score(experiment, run)


def initialize_worker():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("marl").setLevel(logging.ERROR)


def run_experiments(experiments, options):
    """`--only` takes algorithm names in lower case."""
    yield "Task", "Algorithm", "Frames", "Metric", "Random policy", f"Seeds {', '.join(map(str, options.seeds))}"
    if options.only:
        experiments = [each for each in experiments if type(each.algorithm).__name__.lower() in options.only]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), initializer=initialize_worker) as pool:
        baselines = {}
        scores = []
        for experiment in experiments:
            if id(experiment.task) not in baselines:
                baselines[id(experiment.task)] = pool.submit(compute_score, experiment, "random")
            scores.append([pool.submit(train_and_score, experiment, seed, options.device) for seed in options.seeds])
        for experiment, futures in zip(experiments, scores, strict=True):
            yield (
                experiment.task.name,
                describe_algorithm(experiment.algorithm),
                f"{experiment.frames:,}",
                experiment.metric,
                baselines[id(experiment.task)].result(),
                ", ".join(future.result() for future in futures),
            )


def run_cooperative(options):
    continuous_classes = (marl.MADDPG, marl.IDDPG, marl.MATD3, marl.MASAC, marl.ISAC, marl.MAPPO, marl.IPPO)
    experiments = [Experiment(NAVIGATION, cls(), 300_000, "solved") for cls in continuous_classes]
    experiments += [
        Experiment(DISCRETE_NAVIGATION, cls(), 300_000, "solved") for cls in (marl.QMIX, marl.VDN, marl.IQL)
    ]
    experiments += [
        Experiment(BALANCE, marl.MADDPG(), 250_000),
        Experiment(REACH, marl.MADDPG(hindsight="future"), 150_000, "success_rate"),
    ]
    return run_experiments(experiments, options)


def run_competitive(options):
    tag = marl.Task("vmas/simple_tag", num_adversaries=2)
    experiments = [
        Experiment(tag, marl.MADDPG(), 300_000, scored_group="adversary"),
        Experiment(marl.Task("marl/sumo"), marl.MADDPG(), 200_000, "win_rate", scored_group="red"),
    ]
    return run_experiments(experiments, options)


def run_single_agent(options):
    experiments = [Experiment(PENDULUM, cls(), 10_000) for cls in (marl.DDPG, marl.TD3, marl.SAC)]
    experiments += [
        Experiment(PENDULUM, marl.REDQ(), 2_000),
        Experiment(PENDULUM, marl.PPO(), 100_000),
        Experiment(PENDULUM, marl.Dreamer(), 20_000),
        Experiment(CARTPOLE, marl.DQN(), 50_000),
    ]
    return run_experiments(experiments, options)


def run_offline(options):
    algorithms = (marl.TD3BC(alpha=0), marl.TD3BC(), marl.DecisionTransformer())
    return run_experiments([Experiment(NAVIGATION, algorithm, 10_000) for algorithm in algorithms], options)


def run_extended(options):
    """Longer runs, and tasks that exercise one feature each."""
    bit_flipping = marl.Task(BitFlipping, max_steps=15)
    experiments = [
        Experiment(BALANCE, marl.MADDPG(), 1_000_000),
        Experiment(marl.Task("vmas/sampling"), marl.MADDPG(), 100_000),
        Experiment(marl.Task("vmas/simple_spread"), marl.MADDPG(), 250_000),
        Experiment(marl.Task("pettingzoo/mpe/simple_spread_v4"), marl.MADDPG(), 100_000),
        Experiment(marl.Task("marl/speaker_listener"), marl.MADDPG(), 1_500_000, "success_rate"),
        Experiment(marl.Task("marl/capture_the_flag"), marl.MADDPG(), 600_000, "win_rate", scored_group="red"),
        Experiment(marl.Task("marl/pursuit"), marl.MADDPG(), 200_000, "win_rate", scored_group="pursuer"),
        Experiment(REACH, marl.MADDPG(), 150_000, "success_rate"),
        Experiment(bit_flipping, marl.DQN(hindsight="future"), 40_000, "success_rate"),
        Experiment(bit_flipping, marl.DQN(), 40_000, "success_rate"),
        Experiment(CARTPOLE, marl.DQN(prioritized=True), 50_000),
        Experiment(PENDULUM, marl.SAC(sde_steps=8), 10_000),
        Experiment(marl.Task("gym/MountainCarContinuous-v0"), marl.DDPG(noise="ou"), 15_000),
        Experiment(marl.Task(Catch), marl.Dreamer(), 30_000),
    ]
    return run_experiments(experiments, options)
