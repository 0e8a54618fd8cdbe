"""Recovers the order of episodes in flat dataset arrays, whose rows may interleave the envs of a vector env.

The stride is the distance from a row to its successor: 1 if episodes are contiguous, and otherwise the number of envs.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from marl.errors import UsageError
from marl.specs import Key

HALF_PRECISION_DTYPES = (torch.bfloat16, torch.float16)
SAMPLE_ROWS = 64
SAMPLE_FEATURES = 64
MAX_STRIDE = 2**14
CANDIDATE_STRIDES = 4
CHUNK_ROWS = 4096
REORDERING_HINT = (
    "Order the rows by env: with each array as [time, env, ...], set timeouts[-1] = True and pass "
    "array.swapaxes(0, 1).reshape(-1, *array.shape[2:])."
)


class SuccessorMatcher:
    """Compares `next_observations` with the `observations` of later rows.

    Args:
        observations: The leaves of the observations, each `[row, ...]`.
        next_observations: The same leaves of the successors.
        allow_rounding: Whether to compare at the lower of their precisions.
    """

    def __init__(
        self, observations: Mapping[Key, Tensor], next_observations: Mapping[Key, Tensor], allow_rounding: bool
    ) -> None:
        self._leaves = []
        for key, column in observations.items():
            current = column.reshape(len(column), -1)
            successor = next_observations[key].reshape(len(column), -1)
            rounding_error = _find_rounding_error(current, successor) if allow_rounding else 0
            self._leaves.append((current, successor, rounding_error))
        self._row_count = len(next(iter(observations.values())))

    def find_discontinuities(self, stride: int) -> Tensor:
        """Return bool `[row_count - stride]`: where a row's successor is not the observation `stride` rows later."""
        is_continued = torch.ones(self._row_count - stride, dtype=torch.bool)
        for current, successor, rounding_error in self._leaves:
            is_continued &= _compare_rows(current[stride:], successor[:-stride], rounding_error)
        return ~is_continued

    def propose_strides(self, rows: Tensor) -> list[int]:
        """Return the strides above 1 at which a sample of `rows` is most often continued."""
        votes = torch.zeros(min(MAX_STRIDE, self._row_count // 2) + 1, dtype=torch.int64)
        for row in _sample_evenly(rows, SAMPLE_ROWS).tolist():
            matches = torch.ones(min(len(votes), self._row_count - row), dtype=torch.bool)
            for current, successor, rounding_error in self._leaves:
                features = _sample_evenly(torch.arange(current.shape[1]), SAMPLE_FEATURES)
                candidates = current[row : row + len(matches), features]
                matches &= _compare_rows(candidates, successor[row, features].expand_as(candidates), rounding_error)
            votes[: len(matches)] += matches
        return (votes[2:].argsort(descending=True, stable=True)[:CANDIDATE_STRIDES] + 2).tolist()


def find_episode_order(matcher: SuccessorMatcher, is_flagged_end: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Return the row order that makes each episode contiguous, and bool `[row]`: where no row continues this one.

    Args:
        matcher: Compares the rows.
        is_flagged_end: Bool `[row]`: where the dataset marks termination or truncation.
        name: The name of the dataset in error messages.

    Raises:
        UsageError: If most rows are neither continued nor flagged as the end of an episode.
    """

    def compute_discontinuity_rate(discontinuities: Tensor) -> float:
        is_unflagged = ~is_flagged_end[: len(discontinuities)]
        return discontinuities[is_unflagged].float().mean().nan_to_num(1.0).item()

    stride = 1
    discontinuities = matcher.find_discontinuities(stride)
    unexplained_rows = (discontinuities & ~is_flagged_end[:-1]).nonzero().flatten()
    if len(unexplained_rows):
        for candidate in matcher.propose_strides(unexplained_rows):
            candidate_discontinuities = matcher.find_discontinuities(candidate)
            if 2 * compute_discontinuity_rate(candidate_discontinuities) <= compute_discontinuity_rate(discontinuities):
                stride = candidate
                discontinuities = candidate_discontinuities
                if not compute_discontinuity_rate(discontinuities):
                    break
        rate = compute_discontinuity_rate(discontinuities)
        if rate > 0.5:
            raise UsageError(
                f"{name}: in {rate:.0%} of the rows that end no episode, 'next_observations' is not a later row of "
                "'observations', so the episodes cannot be recovered. Pass the rows in order, with both arrays "
                "processed alike. For independent transitions, such as a shuffled replay buffer, set "
                "timeouts = ~terminals."
            )
    order = (torch.arange(len(is_flagged_end)) % stride).argsort(stable=True)
    return order, torch.cat([discontinuities, torch.ones(stride, dtype=torch.bool)])


def find_autoreset_rows(
    observations: Mapping[Key, Tensor],
    next_observations: Mapping[Key, Tensor],
    rewards: Tensor,
    end_rows: Tensor,
    candidate_rows: Tensor,
) -> Tensor:
    """Return `candidate_rows` if they are the resets of Gymnasium's next-step autoreset, and otherwise no rows.

    Such a row has no reward, starts near the observation of the row before, and leads to a distant one.

    Args:
        observations: The leaves of the observations, each `[row, ...]`.
        next_observations: The same leaves of the successors.
        rewards: `[row, agent]`.
        end_rows: The last rows of episodes.
        candidate_rows: The row after each of `end_rows`.
    """
    if not len(end_rows) or rewards[candidate_rows].any():
        return candidate_rows[:0]
    sample = _sample_evenly(torch.arange(len(end_rows)), CHUNK_ROWS)
    ends = end_rows[sample]
    candidates = candidate_rows[sample]
    typical_rows = _sample_evenly(torch.arange(len(rewards)), CHUNK_ROWS)
    distances = torch.zeros(3)
    for key, column in observations.items():
        current = _sample_features(column)
        successor = _sample_features(next_observations[key])
        scale = current.std(0).clamp(min=1e-12)
        steps = (
            successor[candidates] - current[candidates],
            current[candidates] - current[ends],
            successor[typical_rows] - current[typical_rows],
        )
        distances += torch.stack([(step / scale).abs().sum(1).median() for step in steps])
    reset_distance, end_distance, typical_distance = distances
    is_autoreset = reset_distance > 2 * end_distance.maximum(typical_distance)
    return candidate_rows if is_autoreset else candidate_rows[:0]


def check_episode_major(observations: Mapping[Key, Tensor], terminated: Tensor, truncated: Tensor, name: str) -> None:
    """Raise `UsageError` if the rows interleave several envs, which cannot be undone without `next_observations`."""
    is_timeout = (truncated & ~terminated)[1:]
    follows_end = (truncated | terminated)[:-1]
    one_step_count = int((is_timeout & follows_end).count_nonzero())
    if one_step_count > 1 and 2 * one_step_count >= is_timeout.count_nonzero() - 1:
        evidence = "most timeouts directly follow another episode's end"
    elif stride := _find_smoother_stride(observations):
        evidence = f"observations are far closer to those {stride} rows later than to the next row's"
    else:
        return
    raise UsageError(
        f"{name} appears to interleave the envs of a vector env: {evidence}. {REORDERING_HINT} "
        "Or add 'next_observations', with which either order is read."
    )


def _find_smoother_stride(observations: Mapping[Key, Tensor]) -> int | None:
    """Return the stride at which observations drift gradually, if at every smaller stride they change far more."""
    row_count = len(next(iter(observations.values())))
    max_stride = min(MAX_STRIDE, row_count // 8)
    if max_stride < 2:
        return None
    rows = _sample_evenly(torch.arange(row_count - 2 * max_stride), SAMPLE_ROWS)
    distances = torch.zeros(2 * max_stride + 1)
    for column in observations.values():
        features = _sample_features(column)
        features /= features.std(0).clamp(min=1e-12)
        for row in rows.tolist():
            distances += (features[row : row + len(distances)] - features[row]).abs().sum(1)
    strides = torch.arange(2, max_stride + 1)
    is_closer = 2 * distances[strides] < distances[1:max_stride].cummin(0).values
    # A periodic sequence also returns to earlier values, but does not move further away at twice the stride.
    is_drifting = (distances[strides] > 0) & (distances[2 * strides] > 1.2 * distances[strides])
    is_next_row_closest = 1.2 * distances[1] < distances[2]
    candidate_strides = strides[is_closer & is_drifting]
    return int(candidate_strides[0]) if len(candidate_strides) and not is_next_row_closest else None


def _find_rounding_error(first: Tensor, second: Tensor) -> float:
    """Return the largest relative rounding error if exactly one of the arrays was stored at half precision, or 0."""
    if first.is_floating_point() and second.is_floating_point():
        for dtype in HALF_PRECISION_DTYPES:
            if first.to(dtype).float().equal(first) != second.to(dtype).float().equal(second):
                return torch.finfo(dtype).eps / 2
    return 0.0


def _compare_rows(first: Tensor, second: Tensor, rounding_error: float) -> Tensor:
    """Return bool `[row]`: where all features are equal. Chunks bound the temporary memory."""
    results = []
    for left, right in zip(first.split(CHUNK_ROWS), second.split(CHUNK_ROWS), strict=True):
        if left.is_floating_point():
            results.append(torch.isclose(left, right.float(), rtol=1e-5 + rounding_error, atol=1e-6).all(1))
        else:
            results.append((left == right.to(left.dtype)).all(1))
    return torch.cat(results)


def _sample_features(column: Tensor) -> Tensor:
    """Return a float copy `[row, feature]` of at most `SAMPLE_FEATURES` features."""
    flat = column.reshape(len(column), -1)
    return flat[:, _sample_evenly(torch.arange(flat.shape[1]), SAMPLE_FEATURES)].float()


def _sample_evenly(values: Tensor, count: int) -> Tensor:
    """Return at most `count` of `values`. Golden-ratio spacing avoids aliasing with any period in the data."""
    if len(values) <= count:
        return values
    fractions = (torch.arange(count, dtype=torch.float64) * (5**0.5 - 1) / 2).frac()
    return values[(fractions * len(values)).long()]
