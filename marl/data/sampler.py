"""The minibatches of an off-policy learner: uniform or prioritised, with n-step returns, hindsight or burn-in."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from marl.data.hindsight import HindsightRelabeler
from marl.data.replay_buffer import Replay
from marl.data.sum_tree import SumTree


class TransitionSampler(nn.Module):
    """Each call samples a batch of transitions from a replay buffer.

    The batch also holds `"position"`, `[batch]`. With priorities or sequences it holds the loss weights `"weight"`,
    `[batch]`, too: the importance-sampling weights, and 0 for steps beyond the newest transition.

    Args:
        replay: The run's replay buffer.
        batch_size: The frames per batch, rounded down to whole sequences.
        buffer_size: Only this many of the newest transitions are sampled. `replay` must have at least this capacity,
            or never overwrite a transition.
        n_step: As in `Replay.sample`.
        gamma: As in `Replay.sample`.
        priority_exponent: Alpha of prioritised replay. With None, sampling is uniform.
        relabeler: If set, it relabels the goals of each batch.
        sequence_length: The consecutive steps in each sequence. The batch is flattened from `[step, sequence]`.
    """

    importance_exponent: Tensor
    """Beta of prioritised replay. With 1, the importance-sampling weights fully correct the sampling bias."""

    def __init__(
        self,
        replay: Replay,
        batch_size: int,
        buffer_size: int,
        n_step: int = 1,
        gamma: Tensor | float = 1.0,
        priority_exponent: float | None = None,
        relabeler: HindsightRelabeler | None = None,
        sequence_length: int = 1,
    ) -> None:
        super().__init__()
        self._replay = replay
        self._buffer_size = min(buffer_size, replay.capacity)
        self._relabeler = relabeler
        self._n_step = n_step
        self._gamma = gamma
        self._sequence_length = sequence_length
        self._num_sequences = max(batch_size // sequence_length, 1)
        device = replay.count.device
        self.priorities = None if priority_exponent is None else SumTree(buffer_size, priority_exponent, device)
        self.register_buffer("importance_exponent", torch.ones((), device=device), persistent=False)
        self._prepared_batch: TensorDictBase | None = None
        if relabeler is not None:
            replay.build_episode_index()

    def prepare_batch(self) -> None:
        """Call this before each update. If relabelling cannot be traced, it samples the batch into static tensors."""
        if self._relabeler is None or self._relabeler.is_traceable:
            return
        batch = self._sample_batch()
        if self._prepared_batch is None:
            self._prepared_batch = batch.clone()
        else:
            self._prepared_batch.update_(batch)

    def forward(self) -> TensorDictBase:
        """Return the next batch."""
        return self._sample_batch() if self._prepared_batch is None else self._prepared_batch.copy()

    def _sample_batch(self) -> TensorDictBase:
        replay = self._replay
        weights = None
        if self.priorities is None:
            positions = replay.sample_positions(self._num_sequences, self._buffer_size)
        else:
            positions, weights = self.priorities.sample(self._num_sequences, replay.count, self.importance_exponent)
        if self._sequence_length > 1:
            sequence_positions = replay.get_future_positions(positions, self._sequence_length).T
            positions = sequence_positions.flatten()
            is_stored = sequence_positions < replay.count
            weights = (is_stored * (1.0 if weights is None else weights)).flatten()
        if self._relabeler is None:
            batch = replay.gather(positions, n_step=self._n_step, gamma=self._gamma)
        else:
            batch = self._relabeler.gather(replay, positions, n_step=self._n_step, gamma=self._gamma)
        batch["position"] = positions
        if weights is not None:
            batch["weight"] = weights
        return batch

    def get_burn_in_batch(self, batch: TensorDictBase, group: str) -> TensorDict:
        """Return the observations of `group` from which `unroll_hidden_states` recomputes the hidden states of `batch`.

        Returns:
            `"observation"` and `"first"`, with batch size `[time, sequence]`. Time covers a burn-in of
            `sequence_length` steps, the sequence itself, and the `n_step - 1` steps after it.
        """
        burn_in_length = self._sequence_length
        start_positions = batch["position"][: self._num_sequences] - burn_in_length * self._replay.num_envs
        total_length = burn_in_length + self._sequence_length + self._n_step - 1
        positions = self._replay.get_future_positions(start_positions, total_length).T
        observations = self._replay.gather(positions.flatten())[group].reshape(*positions.shape, -1)["observation"]
        is_first = self._replay.is_episode_start(positions)
        return TensorDict({"observation": observations, "first": is_first}, positions.shape)

    def add_priorities(self, new_count: int) -> None:
        """Give the replay buffer's newest `new_count` transitions the maximum priority."""
        if self.priorities is not None:
            count = self._replay.count
            self.priorities.add(count - 1 - torch.arange(min(new_count, self._buffer_size), device=count.device))

    def update_priorities(self, batch: TensorDictBase, td_errors: Tensor) -> None:
        """Set priorities from the absolute `td_errors`, `[batch]`. A sequence's mean is stored at its first step."""
        if self.priorities is not None:
            is_stored = (batch["weight"] > 0).view(self._sequence_length, -1)
            error_sums = (td_errors.view(self._sequence_length, -1) * is_stored).sum(0)
            mean_errors = error_sums / is_stored.sum(0).clamp(min=1)
            self.priorities.update(batch["position"][: self._num_sequences], mean_errors)
