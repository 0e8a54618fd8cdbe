"""An index from each transition in the replay buffer to the first and last position of its episode."""

import torch
from torch import Tensor


class EpisodeIndex:
    """Tracks the episode boundaries of a `Replay`. A look-up is three gathers, so it can be compiled.

    Args:
        capacity: The capacity of the replay buffer.
        num_envs: The number of environments whose transitions are interleaved in it.
        device: The device of the replay buffer.
    """

    def __init__(self, capacity: int, num_envs: int, device: torch.device) -> None:
        self._capacity = capacity
        self._num_envs = num_envs
        self._episode_numbers = torch.zeros(capacity, dtype=torch.int64, device=device)
        """For each row of the replay buffer, the number of its episode among those of its environment."""
        self._current_episode_numbers = torch.zeros(num_envs, dtype=torch.int64, device=device)
        self._slot_count = (capacity // num_envs + 2) * num_envs
        self._last_positions = torch.full((self._slot_count + 1,), -1, device=device)
        """A ring buffer of each episode's newest position. It can hold one episode per stored step, and the episode
        before the oldest. The extra entry at the end receives the writes that are discarded."""

    def _get_episode_slots(self, episode_numbers: Tensor, positions: Tensor) -> Tensor:
        """Return indices into `_last_positions`. `positions` only selects the environment."""
        return (episode_numbers * self._num_envs + positions % self._num_envs) % self._slot_count

    def add_steps(self, start_position: Tensor | int, done: Tensor) -> None:
        """Index new transitions, which must be whole steps of all environments.

        Args:
            start_position: The position of the first transition.
            done: Bool `[step * env]`: where an episode ends.
        """
        done = done.view(-1, self._num_envs).long()
        episode_numbers = (self._current_episode_numbers + done.cumsum(0) - done).flatten()
        self._current_episode_numbers += done.sum(0)
        positions = start_position + torch.arange(len(episode_numbers), device=done.device)
        self._episode_numbers[positions[-self._capacity :] % self._capacity] = episode_numbers[-self._capacity :]
        episode_slots = self._get_episode_slots(episode_numbers, positions)
        is_newest_step = torch.cat([done[:-1], torch.ones_like(done[-1:])]).flatten().bool()
        self._last_positions[torch.where(is_newest_step, episode_slots, self._slot_count)] = positions

    def rebuild(self, positions: Tensor, done: Tensor) -> None:
        """Discard the index, and build it from all stored `positions`, oldest first, and their `done` flags."""
        self._current_episode_numbers.zero_()
        self._last_positions.fill_(-1)
        # The oldest step may be partly overwritten, so it is padded to a whole step.
        padding = int(positions[0]) % self._num_envs
        self.add_steps(int(positions[0]) - padding, torch.cat([done.new_zeros(padding), done]))

    def get_bounds(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first and the newest position of each episode. The first may already be overwritten."""
        episode_numbers = self._episode_numbers[positions % self._capacity]
        previous_episode_end = self._last_positions[self._get_episode_slots(episode_numbers - 1, positions)]
        last_positions = self._last_positions[self._get_episode_slots(episode_numbers, positions)]
        return torch.where(episode_numbers > 0, previous_episode_end + self._num_envs, 0), last_positions
