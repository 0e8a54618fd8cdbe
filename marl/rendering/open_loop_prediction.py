"""Compares the open-loop prediction of a Dreamer world model with the real trajectory."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marl.envs.base import Env
from marl.envs.task import TaskLike
from marl.errors import UsageError, make_unknown_name_error
from marl.models.decoders import Reconstruction, make_reconstruction_targets
from marl.models.rssm import DreamerPolicy
from marl.rendering.prediction_plot import SUFFIXES, save_prediction_plot
from marl.rng import RandomStream, SeedStream, derive_seed
from marl.training.actors import Actor, Teams, expand_to_groups, make_actor
from marl.training.config_parsing import load_if_path
from marl.training.runs.run import Run
from marl.training.task_preparation import prepare_evaluation_task
from marl.validation import check_choice, check_number

MAX_STEPS = 1_000
MAX_INACTIVE_STEPS = 10_000
"""The number of steps to wait for an agent that is inactive at the start."""


@dataclass(frozen=True)
class Imagination:
    """One agent's real trajectory, and its world model's open-loop prediction of it.

    `real` and `predicted` have the same keys and shapes:

    - `"reward"`: `[step - 1]`, the reward that came with each observation after the first.
    - `"numbers"`: `[step, feature]`, the flattened observation without its images. Discrete entries are one-hot.
    - `"image"`, or `"image.KEY"` in a nested observation: `[step, channel, height, width]`, from 0 to 1.
    """

    real: dict[str, Tensor]
    """The trajectory from the environment."""
    predicted: dict[str, Tensor]
    """The model's reconstruction of the first `watched` steps, and its prediction of the others."""
    watched: int
    """The number of observations that the model received. For later steps it received only the actions."""
    scales: dict[str, Tensor]
    """From training: the root mean square of `"reward"`, and the standard deviation of each of the `"numbers"`."""


def imagine(
    teams: Teams,
    task: TaskLike | None = None,
    out: str | Path | None = None,
    *,
    watch: int = 3,
    steps: int = 20,
    agent: str | None = None,
    seed: int = 0,
) -> Imagination:
    """Run the start of an episode, and predict it with a Dreamer world model from its first observations and actions.

    Args:
        teams: A run or its directory, a policy or its file, or `{group: policy source}` as in `evaluate`.
        task: The task. The default is that of the run.
        out: A `.png`, `.pdf` or `.svg` file for a plot of the result. A different existing file is renamed to a backup.
        watch: The number of observations that the model receives. In a shorter episode it receives all but the last.
        steps: The number of observations that it then predicts from actions alone, unless the episode ends sooner.
        agent: The name of the agent. The default is the first agent that has a world model.
        seed: Seeds the initial state and any random actions.

    Returns:
        The real and the predicted observations and rewards.

    Raises:
        UsageError: If an argument is invalid, or no policy has a world model.
    """
    check_number("watch", watch, low=1, high=MAX_STEPS, integer=True)
    check_number("steps", steps, low=1, high=MAX_STEPS, integer=True)
    if out is not None:
        check_choice(f"The suffix of {out}", Path(out).suffix.lower(), SUFFIXES)
    teams = load_if_path(teams)
    if task is None:
        if not isinstance(teams, Run):
            raise UsageError("task is None, but only a run records its task. Pass a run, or give imagine the task too.")
        task = teams.task
    with (
        prepare_evaluation_task(task, teams).make(1, seed, compile=False) as env,
        RandomStream(derive_seed(seed, SeedStream.ROLLOUT)),
        torch.no_grad(),
    ):
        actors = {group: make_actor(source, env, group) for group, source in expand_to_groups(teams, env).items()}
        agent, policy = _select_agent(env, actors, agent)
        agent_index = env.groups[policy.group].index(agent)
        transitions = _collect_transitions(
            env, actors, group=policy.group, agent_index=agent_index, max_count=watch + steps - 1
        )
        context_length = min(watch, len(transitions))
        imagination = _predict_trajectory(policy, transitions, agent_index=agent_index, context_length=context_length)
    if out is not None:
        save_prediction_plot(
            Path(out).expanduser(),
            title=f"{env.name}: open-loop prediction for {agent}",
            real=imagination.real,
            predicted=imagination.predicted,
            scales=imagination.scales,
            context_length=context_length,
        )
    return imagination


def _select_agent(env: Env, actors: Mapping[str, Actor], agent: str | None) -> tuple[str, DreamerPolicy]:
    """Return the name and the policy of `agent`, or of the first agent that has a world model."""
    policies = {
        name: actor for group, actor in actors.items() if isinstance(actor, DreamerPolicy) for name in env.groups[group]
    }
    if not policies:
        raise UsageError("None of the teams has a world model. Pass a run or a policy that was trained with Dreamer.")
    if agent is None:
        agent = next(iter(policies))
    if agent not in policies:
        raise make_unknown_name_error(env.name, "agent with a world model named", agent, valid_names=policies)
    return agent, policies[agent]


def _collect_transitions(
    env: Env, actors: Mapping[str, Actor], *, group: str, agent_index: int, max_count: int
) -> list[TensorDictBase]:
    """Return up to `max_count` consecutive transitions of one episode in which the agent is active."""
    data = env.reset()
    transitions = []
    for _ in range(MAX_INACTIVE_STEPS + max_count):
        for actor in actors.values():
            actor(data)
        next_data = env.step(data)["next"]
        is_active = "alive" not in data[group] or bool(data[group, "alive"][0, agent_index])
        if is_active:
            transitions.append(data)
        done = next_data["terminated"] | next_data["truncated"]
        if transitions and (done.item() or not is_active or len(transitions) == max_count):
            return transitions
        data = env.reset(done)
    agent = env.groups[group][agent_index]
    raise UsageError(f"Agent {agent!r} was inactive for {MAX_INACTIVE_STEPS:,} steps. Pass another name as agent.")


def _predict_trajectory(
    policy: DreamerPolicy, transitions: list[TensorDictBase], *, agent_index: int, context_length: int
) -> Imagination:
    group = policy.group
    world_model = policy.world
    group_steps = [transitions[0][group], *(transition["next", group] for transition in transitions)]
    observations = TensorDict.cat([step.select("observation") for step in group_steps])["observation"]
    actions = [policy.action_spec.encode(transition[group, "action"], normalize=True) for transition in transitions]
    states = _compute_latent_states(policy, observations, actions, context_length=context_length)

    normalizer = policy.encoder.normalizer
    scales = {"reward": world_model.rewards.rms, "numbers": 1 / normalizer.inverse_std}

    def select_agent_entries(reconstruction: Reconstruction, rewards: Tensor) -> dict[str, Tensor]:
        entries = {"reward": rewards[:, agent_index]}
        for image_key, values in reconstruction.items():
            if image_key is None:
                entries["numbers"] = normalizer.mean + scales["numbers"] * values[:, agent_index]
            else:
                entries[".".join(("image", *image_key))] = values[:, agent_index].clamp(0, 1)
        return entries

    real_rewards = torch.cat([step["reward"] for step in group_steps[1:]]).squeeze(-1)
    real = select_agent_entries(make_reconstruction_targets(policy.encoder, observations), real_rewards)
    if "numbers" in real:  # The reconstruction targets have their outliers clipped, so use the raw observations.
        real["numbers"] = policy.encoder.flatten_vectors(observations)[:, agent_index]
    normalized_rewards = world_model.predict_reward_and_continue(torch.cat(states[1:]))[0]
    predicted = select_agent_entries(world_model.decoder(torch.cat(states)), normalized_rewards * scales["reward"])
    return Imagination(real=real, predicted=predicted, watched=context_length, scales=scales)


def _compute_latent_states(
    policy: DreamerPolicy, observations: Tensor | TensorDictBase, actions: list[Tensor], *, context_length: int
) -> list[Tensor]:
    """Return the state `[1, agent, state_size]` at each step: the posterior during the context, then the prior."""
    world_model = policy.world
    num_agents = actions[0].shape[1]
    state = torch.zeros(1, num_agents, world_model.state_size)
    states = []
    for step, previous_action in enumerate([torch.zeros_like(actions[0]), *actions]):
        if step < context_length:
            features = policy.encoder(observations[step : step + 1])
            state, _ = world_model.observe_step(state, previous_action, features, sample=False)
        else:
            state = world_model.imagine_step(state, previous_action, sample=False)
        states.append(state)
    return states
