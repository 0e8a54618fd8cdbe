# /// script
# requires-python = "==3.14.*"
# dependencies = ["jaxmarl", "optax"]
# ///
"""Train IPPO on JaxMARL's simple_spread for the JSON workload in the first argument, and print its timings.

As in JaxMARL's baselines, a whole run is one XLA program, which `vmap` applies to all seeds.
"""

import json
import sys
import time
from itertools import pairwise
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jaxmarl
import optax

VALUE_WEIGHT = 0.25
workload = SimpleNamespace(**json.loads(sys.argv[1]))
jax.config.update("jax_default_matmul_precision", "float32")  # A GPU would otherwise use TF32.
env = jaxmarl.make("MPE_simple_spread_v3")
optimizer = optax.chain(optax.clip_by_global_norm(workload.max_grad_norm), optax.adam(workload.lr))


class Transition(NamedTuple):
    observation: jax.Array
    action: jax.Array
    log_prob: jax.Array
    value: jax.Array
    reward: jax.Array
    done: jax.Array


def initialize_mlp(key, input_size, output_size):
    shapes = list(pairwise([input_size, *workload.hidden, output_size]))
    keys = jax.random.split(key, len(shapes))
    return [
        (jax.random.normal(layer_key, shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
        for layer_key, shape in zip(keys, shapes, strict=True)
    ]


def apply_mlp(layers, features):
    *hidden_layers, (output_weight, output_bias) = layers
    for weight, bias in hidden_layers:
        features = jnp.tanh(features @ weight + bias)
    return features @ output_weight + output_bias


def concatenate_agents(values):
    return jnp.concatenate([values[agent] for agent in env.agents])


def select_log_prob(log_probs, action):
    return (log_probs * jax.nn.one_hot(action, log_probs.shape[-1])).sum(-1)


def compute_value(parameters, observation):
    return apply_mlp(parameters["critic"], observation)[:, 0]


def compute_loss(parameters, observation, action, old_log_prob, advantage, value_target):
    log_probs = jax.nn.log_softmax(apply_mlp(parameters["actor"], observation))
    ratio = jnp.exp(select_log_prob(log_probs, action) - old_log_prob)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    clipped_ratio = ratio.clip(1 - workload.clip, 1 + workload.clip)
    surrogate = jnp.minimum(ratio * advantage, clipped_ratio * advantage).mean()
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1).mean()
    value_loss = jnp.square(compute_value(parameters, observation) - value_target).mean()
    return VALUE_WEIGHT * value_loss - surrogate - workload.entropy_weight * entropy


def collect_rollout(parameters, env_carry, key):
    def collect_step(env_carry, step_key):
        observation, env_state = env_carry
        action_key, env_key = jax.random.split(step_key)
        log_probs = jax.nn.log_softmax(apply_mlp(parameters["actor"], observation))
        action = jax.random.categorical(action_key, log_probs)
        actions = dict(zip(env.agents, action.reshape(len(env.agents), -1), strict=True))
        env_keys = jax.random.split(env_key, workload.num_envs)
        next_observation, env_state, reward, done, _ = jax.vmap(env.step)(env_keys, env_state, actions)
        transition = Transition(
            observation=observation,
            action=action,
            log_prob=select_log_prob(log_probs, action),
            value=compute_value(parameters, observation),
            reward=concatenate_agents(reward),
            done=concatenate_agents(done),
        )
        return (concatenate_agents(next_observation), env_state), transition

    return jax.lax.scan(collect_step, env_carry, jax.random.split(key, workload.rollout_steps))


def compute_gae(rollout, last_value):
    def accumulate_advantage(carry, step):
        advantage, next_value = carry
        bootstrap = workload.gamma * (1 - step.done) * (next_value + workload.gae_lambda * advantage)
        advantage = step.reward - step.value + bootstrap
        return (advantage, step.value), advantage

    return jax.lax.scan(accumulate_advantage, (jnp.zeros_like(last_value), last_value), rollout, reverse=True)[1]


def update_minibatch(train_state, minibatch):
    parameters, optimizer_state = train_state
    updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(parameters, *minibatch), optimizer_state)
    return (optax.apply_updates(parameters, updates), optimizer_state), None


def run_iteration(carry, key):
    train_state, env_carry = carry
    collection_key, update_key = jax.random.split(key)
    env_carry, rollout = collect_rollout(train_state[0], env_carry, collection_key)
    advantage = compute_gae(rollout, last_value=compute_value(train_state[0], env_carry[0]))
    fields = [rollout.observation, rollout.action, rollout.log_prob, advantage, advantage + rollout.value]
    flat_fields = [field.reshape(-1, *field.shape[2:]) for field in fields]

    def run_epoch(train_state, epoch_key):
        indices = jax.random.permutation(epoch_key, advantage.size).reshape(workload.minibatches, -1)
        return jax.lax.scan(update_minibatch, train_state, [field[indices] for field in flat_fields])

    train_state, _ = jax.lax.scan(run_epoch, train_state, jax.random.split(update_key, workload.epochs))
    return (train_state, env_carry), rollout.reward.mean()


def train(key):
    actor_key, critic_key, reset_key, training_key = jax.random.split(key, 4)
    observations, env_state = jax.vmap(env.reset)(jax.random.split(reset_key, workload.num_envs))
    observation = concatenate_agents(observations)
    parameters = {
        "actor": initialize_mlp(actor_key, observation.shape[-1], env.action_space(env.agents[0]).n),
        "critic": initialize_mlp(critic_key, observation.shape[-1], 1),
    }
    carry = (parameters, optimizer.init(parameters)), (observation, env_state)
    return jax.lax.scan(run_iteration, carry, jax.random.split(training_key, workload.rollouts))[1]


def measure_training():
    """Return the seconds for compiling, and for the faster of two runs."""
    keys = jax.random.split(jax.random.key(0), workload.seeds)
    start_time = time.perf_counter()
    program = jax.jit(jax.vmap(train)).lower(keys).compile()
    timestamps = [time.perf_counter()]
    for _ in range(2):
        jax.block_until_ready(program(keys))
        timestamps.append(time.perf_counter())
    seconds = min(end - start for start, end in pairwise(timestamps))
    return {"compile_seconds": timestamps[0] - start_time, "seconds": seconds}


if __name__ == "__main__":
    print(json.dumps(measure_training()))
