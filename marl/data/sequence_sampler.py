"""Samples sequences of consecutive observations from the replay buffer, to train a world model."""

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from marl.data.replay_buffer import Replay
from marl.envs.base import merge_by_mask

JUMP_PROBABILITY = 1 / 8


class SequenceSampler(nn.Module):
    """Keeps one read cursor per sequence. Each call returns the next `sequence_length` observations of each cursor.

    A sequence usually continues where the previous batch stopped, so a recurrent state that is carried between batches
    spans as many steps as it does when acting. With `JUMP_PROBABILITY`, a cursor jumps to a uniformly sampled position.

    A sequence crosses episode boundaries, and includes both the final observation of one episode and the first of the
    next. Terminal states are therefore as frequent as during collection, unlike in `Replay.windows`.

    Args:
        replay: The run's replay buffer.
        group: The group whose data is sampled.
        num_sequences: The sequences per batch.
        sequence_length: The observations per sequence.
        buffer_size: Only this many of the newest transitions are sampled.
    """

    positions: Tensor
    """The cursors, `[sequence]`. A value of -1 forces a jump. The name is stored in checkpoints."""

    def __init__(self, replay: Replay, group: str, num_sequences: int, sequence_length: int, buffer_size: int) -> None:
        super().__init__()
        self._replay = replay
        self._group = group
        self._sequence_length = sequence_length
        self._buffer_size = min(buffer_size, replay.capacity)
        self.register_buffer("positions", torch.full((num_sequences,), -1, device=replay.count.device))

    def forward(self) -> TensorDictBase:
        """Return observations, each with the transition that led to it, with batch size `[time, sequence, agent]`.

        - `"observation"`, and `"action_mask"` if the task has one.
        - `"first"`: the observation starts an episode or follows a jump, so the recurrent state must be reset.
        - `"action"`, `"reward"` and the agent's own `"terminated"`: of the preceding transition, unless `"first"`.
        - `"valid"`: False for an inactive agent, and beyond the newest transition.
        """
        positions, is_first = self._advance_cursors()
        transitions = self._replay.gather(positions)
        group_batch = transitions[self._group]
        next_group_batch = transitions["next", self._group]
        batch = group_batch.select("observation", "action_mask", strict=False)
        batch = batch.apply(lambda current, successor: merge_by_mask(is_first, current, successor), next_group_batch)
        terminated = transitions["next", "terminated"][:, None]
        valid = (positions < self._replay.count)[:, None]
        if "alive" in group_batch:
            terminated = terminated | ~next_group_batch["alive"]
            valid = valid & group_batch["alive"]
        flags = {"first": is_first[:, None], "terminated": terminated & ~is_first[:, None], "valid": valid}
        batch.update({name: flag.expand(group_batch.batch_size) for name, flag in flags.items()})
        batch.update({"action": group_batch["action"], "reward": next_group_batch["reward"]})
        return batch.unflatten(0, (self._sequence_length, -1))

    def _advance_cursors(self) -> tuple[Tensor, Tensor]:
        """Return, flattened from `[time, sequence]`, the position of each observation's transition and `is_first`.

        The observation is the transition's own where `is_first` is true, and otherwise its successor.
        """
        replay = self._replay
        cursors = self.positions
        is_out_of_range = (cursors < (replay.count - self._buffer_size).clamp(min=0)) | (cursors >= replay.count)
        jumps = is_out_of_range | (torch.rand(len(cursors), device=cursors.device) < JUMP_PROBABILITY)
        start_positions = torch.where(jumps, replay.sample_positions(len(cursors), self._buffer_size), cursors)
        candidate_positions = replay.get_future_positions(start_positions, self._sequence_length).T

        # Each transition contributes its successor. After a reset or a jump, it first contributes its own observation.
        time = torch.arange(self._sequence_length, device=cursors.device)[:, None]
        contributes_two = replay.is_episode_start(candidate_positions) | (jumps & (time == 0))
        cumulative_counts = (1 + contributes_two).cumsum(0)
        candidate_indices = (cumulative_counts <= time[:, None]).sum(1)
        positions = candidate_positions.gather(0, candidate_indices)
        is_first = cumulative_counts.gather(0, candidate_indices) == time + 2

        # A cursor that passed the newest transition has skipped steps, so it must jump even if those are stored later.
        next_cursors = positions[-1] + replay.num_envs * ~is_first[-1]
        self.positions.copy_(torch.where(positions[-1] < replay.count, next_cursors, -1))
        return positions.flatten(), is_first.flatten()
