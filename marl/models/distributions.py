"""Action distributions for each type of space.

Each is built from a spec and a network's flat output `[*batch, agent, flat_size(spec)]`. Samples have the spec's shape.
`log_prob`, `entropy` and `kl` return one number per agent, `[*batch, agent]`, and `mode` is the deterministic action.

Arguments are not validated, since reading tensor values in Python would prevent compilation. The categorical and
squashed distributions do not use torch's, which lack action masks, axes with different numbers of actions, and a mix
of bounded and unbounded axes.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Distribution, Normal, kl_divergence, register_kl

from marl import specs
from marl.errors import UsageError
from marl.models.policy_type import Sampling
from marl.specs import Box, Key, Spec, Value

LOG_STD_RANGE = (-5.0, 2.0)
MIN_ACTION_SCALE = 1e-12
"""Replaces the scale, which is half the range, of an axis whose bounds are equal."""
MAX_ACTION_SCALE = 1e15
"""At slightly larger scales, a Gaussian's variance overflows float32."""
MASKED_LOGIT = -1e30
"""The logit of an invalid action. It is finite, so that its product with a probability of zero is zero."""


class ActionDistribution(Distribution):
    """The base class of the distributions over a group's actions, with batch shape `[*batch, agent]`."""

    has_rsample = True
    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, batch_shape: torch.Size, event_shape: torch.Size) -> None:
        super().__init__(batch_shape, event_shape, validate_args=False)

    @classmethod
    def flat_size(cls, spec: Any) -> int:
        """Return the number of network outputs per agent that `from_flat` needs for `spec`."""
        return spec.num_features

    @classmethod
    def from_flat(cls, spec: Any, flat: Tensor, mask: Tensor | None = None) -> Self:
        """Build the distribution from a network's output.

        Args:
            spec: The action spec.
            flat: `[*batch, agent, flat_size(spec)]`.
            mask: Bool `[*batch, agent, num_discrete_actions]`, true for valid actions.
        """
        raise NotImplementedError

    def select_action(self, sample: Sampling) -> Value:
        """Return a sample or the mode. With `sample="discrete"`, only discrete actions are sampled."""
        return self.sample() if sample and sample != "discrete" else self.mode

    def relaxed_sample(self) -> Value:
        """Like `rsample`, but discrete actions are Gumbel-softmax weights and not one-hot vectors."""
        return self.rsample()

    def get_component(self, key: Key) -> Any:
        """Return the distribution of one component of a nested action, by its key in `Spec.leaves`."""
        return self

    def kl(self, other: Self) -> Tensor:
        """Return `KL(self || other)`, `[*batch, agent]`, for a distribution of the same class and spec."""
        if type(other) is not type(self):
            raise UsageError(f"There is no KL divergence from {type(self).__name__} to {type(other).__name__}.")
        return self._compute_kl(other)

    def _compute_kl(self, other: Self) -> Tensor:
        raise NotImplementedError

    def _sum_event_axes(self, values: Tensor) -> Tensor:
        return values.flatten(-len(self.event_shape)).sum(-1) if self.event_shape else values


@register_kl(ActionDistribution, ActionDistribution)
def _compute_registered_kl(first: ActionDistribution, second: ActionDistribution) -> Tensor:
    return first.kl(second)


class Deterministic(ActionDistribution):
    """A point mass. `from_flat` squashes the network's output into the box.

    Args:
        action: `[*batch, agent, *event_shape]`.
        event_axes: The number of axes of one agent's action.
    """

    def __init__(self, action: Tensor, event_axes: int = 1) -> None:
        self.action = action
        batch_shape, event_shape = _split_shape(action, event_axes)
        super().__init__(batch_shape, event_shape)

    @classmethod
    def from_flat(cls, spec: Box, flat: Tensor, mask: Tensor | None = None) -> Self:
        return cls(spec.squash(_reshape_to_spec(spec, flat)), event_axes=len(spec.shape) - 1)

    @property
    def mode(self) -> Tensor:
        return self.action

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.action.expand(*sample_shape, *self.action.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        self._raise_undefined("density")

    def entropy(self) -> Tensor:
        self._raise_undefined("entropy")

    def _compute_kl(self, other: Self) -> Tensor:
        self._raise_undefined("KL divergence")

    def _raise_undefined(self, quantity: str) -> NoReturn:
        raise UsageError(f"A deterministic action has no {quantity}. Use Gaussian or TanhGaussian.")


class Gaussian(ActionDistribution):
    """A diagonal Gaussian. Samples can be out of bounds, so clamp them before stepping an env.

    `from_flat` reads the means and then the log standard deviations, in units of half the box's range.

    Args:
        mean: `[*batch, agent, *event_shape]`.
        std: The standard deviations, with the same shape.
        event_axes: The number of axes of one agent's action.
    """

    def __init__(self, mean: Tensor, std: Tensor, event_axes: int = 1) -> None:
        self.normal = Normal(mean, std, validate_args=False)
        batch_shape, event_shape = _split_shape(self.normal.loc, event_axes)
        super().__init__(batch_shape, event_shape)

    @classmethod
    def flat_size(cls, spec: Box) -> int:
        if spec.max_scale > MAX_ACTION_SCALE:
            raise UsageError(f"A Gaussian policy cannot span {spec}. Narrow those bounds, or make them infinite.")
        return 2 * spec.num_features

    @classmethod
    def from_flat(cls, spec: Box, flat: Tensor, mask: Tensor | None = None) -> Self:
        mean, std = _compute_scaled_mean_and_std(spec, flat)
        return cls(mean, std, event_axes=len(spec.shape) - 1)

    @property
    def mode(self) -> Tensor:
        return self.normal.loc

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.normal.rsample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._sum_event_axes(self.normal.log_prob(value))

    def entropy(self) -> Tensor:
        return self._sum_event_axes(self.normal.entropy())

    def _compute_kl(self, other: Self) -> Tensor:
        return self._sum_event_axes(kl_divergence(self.normal, other.normal))


class ClippedGaussian(Gaussian):
    """A `Gaussian` clamped to a box (Fujita and Maeda, 2018; arXiv:1802.07564).

    Each bound has the probability mass of the tail beyond it. `entropy` and `kl` are those before clamping.

    Args:
        mean: `[*batch, *spec.shape]`, in the action's units.
        std: The standard deviations, with the same shape.
        spec: The box.
    """

    def __init__(self, mean: Tensor, std: Tensor, spec: Box) -> None:
        super().__init__(mean, std, event_axes=len(spec.shape) - 1)
        self.spec = spec

    @classmethod
    def from_flat(cls, spec: Box, flat: Tensor, mask: Tensor | None = None) -> Self:
        mean, std = _compute_scaled_mean_and_std(spec, flat)
        return cls(mean, std, spec)

    @property
    def mode(self) -> Tensor:
        return self.spec.clamp(self.normal.loc)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.spec.clamp(super().rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        z_score = (value - self.normal.loc) / self.normal.scale
        is_at_low = value <= self.spec.low
        # In float32 the tail mass underflows to zero beyond about 13 standard deviations.
        tail_z_score = torch.where(is_at_low, -z_score, z_score).clamp(max=10)
        log_tail_mass = (tail_z_score / math.sqrt(2)).erfc().div(2).log()
        is_at_bound = is_at_low | (value >= self.spec.high)
        return self._sum_event_axes(torch.where(is_at_bound, log_tail_mass, self.normal.log_prob(value)))


class TanhGaussian(ActionDistribution):
    """A diagonal Gaussian squashed into a box by tanh (Haarnoja et al., 2018; arXiv:1812.05905).

    `mode` is the squashed mean. Unbounded axes are not squashed, and axes with only one bound are not supported.

    Args:
        mean: The mean before squashing, `[*batch, *spec.shape]`.
        std: The standard deviations before squashing, with the same shape.
        spec: The box.
    """

    def __init__(self, mean: Tensor, std: Tensor, spec: Box) -> None:
        self.normal = Normal(mean, std, validate_args=False)
        self.spec = spec
        self._last_sample: Tensor | None = None
        self._last_unsquashed_sample: Tensor | None = None
        batch_shape, event_shape = _split_shape(self.normal.loc, len(spec.shape) - 1)
        super().__init__(batch_shape, event_shape)

    @classmethod
    def flat_size(cls, spec: Box) -> int:
        cls._check_bounds(spec)
        return 2 * spec.num_features

    @classmethod
    def from_flat(cls, spec: Box, flat: Tensor, mask: Tensor | None = None) -> Self:
        cls._check_bounds(spec)
        mean, std = _compute_mean_and_std(spec, flat)
        return cls(mean, std, spec)

    @staticmethod
    def _check_bounds(spec: Box) -> None:
        if spec.has_half_bounded_axis:
            raise UsageError(
                f"A tanh Gaussian, the policy of SAC and Dreamer, needs two bounds or none on each axis, unlike "
                f"{spec}. Use TD3, or a clipped Gaussian as in PPO."
            )

    @property
    def mode(self) -> Tensor:
        return self.spec.squash(self.normal.loc)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        # tanh rounds to 1 above about 9 and is then not invertible, so log_prob reuses the unsquashed sample.
        self._last_unsquashed_sample = self.normal.rsample(torch.Size(sample_shape))
        self._last_sample = self.spec.squash(self._last_unsquashed_sample)
        return self._last_sample

    def log_prob(self, value: Tensor) -> Tensor:
        scale = self.spec.scale.clamp(min=MIN_ACTION_SCALE)
        unsquashed = self._last_unsquashed_sample
        if unsquashed is None or value is not self._last_sample:
            normalized = (value - self.spec.center) / scale
            unsquashed = torch.where(self.spec.bounded, normalized.clamp(-1 + 1e-6, 1 - 1e-6).atanh(), normalized)
        # A numerically stable form of log(scale * (1 - tanh(x)^2)).
        log_jacobian = scale.log() + 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))
        log_density = self.normal.log_prob(unsquashed) - torch.where(self.spec.bounded, log_jacobian, 0.0)
        return self._sum_event_axes(log_density)

    def entropy(self) -> Tensor:
        raise UsageError("A squashed Gaussian's entropy has no closed form. Estimate it by -log_prob(rsample()).")

    def _compute_kl(self, other: Self) -> Tensor:
        # The KL divergence is invariant under an invertible map.
        return self._sum_event_axes(kl_divergence(self.normal, other.normal))


class MultiCategorical(ActionDistribution):
    """Independent categorical distributions, one for each component of a `MultiDiscrete` action.

    `sample` and `mode` return indices. `rsample` returns a one-hot sample, `[*batch, agent, num_discrete_actions]`,
    with the straight-through gradient of a Gumbel-softmax at temperature 1 (Jang et al., 2017; arXiv:1611.01144).
    `log_prob` accepts both forms.

    Args:
        logits: The concatenated logits of all components, `[*batch, agent, num_discrete_actions]`.
        spec: The action spec.
        mask: Bool, with the shape of `logits`. An action where it is false has probability zero.
    """

    def __init__(self, logits: Tensor, spec: specs.MultiDiscrete, mask: Tensor | None = None) -> None:
        masked_logits = logits if mask is None else logits.masked_fill(~mask, MASKED_LOGIT)
        self.logits = torch.cat([component.log_softmax(-1) for component in masked_logits.split(spec.sizes, -1)], -1)
        self.spec = spec
        super().__init__(logits.shape[:-1], spec.shape[1:])

    @classmethod
    def from_flat(cls, spec: specs.MultiDiscrete, flat: Tensor, mask: Tensor | None = None) -> Self:
        return cls(flat, spec, mask)

    @property
    def probs(self) -> Tensor:
        """The probabilities of all components' actions, `[*batch, agent, num_discrete_actions]`."""
        return self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return self.spec.masked_argmax(self.logits)

    def select_action(self, sample: Sampling) -> Tensor:
        return self.sample() if sample else self.mode

    def _add_gumbel_noise(self, sample_shape: Sequence[int]) -> Tensor:
        uniform = torch.rand(*sample_shape, *self.logits.shape, device=self.logits.device)
        return self.logits - (-uniform.clamp(min=1e-20).log()).log()

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.spec.masked_argmax(self._add_gumbel_noise(sample_shape))

    def relaxed_sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        components = self._add_gumbel_noise(sample_shape).split(self.spec.sizes, -1)
        return torch.cat([component.softmax(-1) for component in components], -1)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        weights = self.relaxed_sample(sample_shape)
        one_hot = self.spec.encode(self.spec.masked_argmax(weights))
        return one_hot + (weights - weights.detach())

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.spec.encode(value) * self.logits).sum(-1)

    def entropy(self) -> Tensor:
        return -(self.probs * self.logits).sum(-1)

    def _compute_kl(self, other: Self) -> Tensor:
        return (self.probs * (self.logits - other.logits)).sum(-1)


class Categorical(MultiCategorical):
    """A categorical distribution over a `Discrete` action.

    Args:
        logits: `[*batch, agent, n]`.
        spec: The action spec, by default inferred from the last axis of `logits`.
        mask: Bool, with the shape of `logits`. An action where it is false has probability zero.
    """

    def __init__(self, logits: Tensor, spec: specs.Discrete | None = None, mask: Tensor | None = None) -> None:
        super().__init__(logits, spec or specs.Discrete(1, logits.shape[-1], logits.device), mask)


class Composite(ActionDistribution):
    """Independent distributions over the components of a nested action. Samples are nested dicts.

    Args:
        parts: The distribution of each component, by name.
    """

    def __init__(self, parts: Mapping[str, ActionDistribution]) -> None:
        self.parts = dict(parts)
        super().__init__(next(iter(self.parts.values())).batch_shape, torch.Size())

    @classmethod
    def flat_size(cls, spec: specs.Composite, continuous: type[ActionDistribution] = Gaussian) -> int:
        return flat_size(spec, continuous)

    @classmethod
    def from_flat(
        cls,
        spec: specs.Composite,
        flat: Tensor,
        mask: Tensor | None = None,
        continuous: type[ActionDistribution] = Gaussian,
    ) -> Self:
        masks = spec.split_mask(mask)
        outputs = flat.split([flat_size(spec[name], continuous) for name in spec], -1)
        components = {
            name: from_flat(spec[name], output, mask=masks[name], continuous=continuous)
            for name, output in zip(spec, outputs, strict=True)
        }
        return cls(components)

    def get_component(self, key: Key) -> Any:
        return self.parts[key[0]].get_component(key[1:]) if key else self

    @property
    def mode(self) -> Value:
        return {name: component.mode for name, component in self.parts.items()}

    def sample(self, sample_shape: Sequence[int] = ()) -> Value:
        return {name: component.sample(torch.Size(sample_shape)) for name, component in self.parts.items()}

    def select_action(self, sample: Sampling) -> Value:
        return {name: component.select_action(sample) for name, component in self.parts.items()}

    def rsample(self, sample_shape: Sequence[int] = ()) -> Value:
        return {name: component.rsample(torch.Size(sample_shape)) for name, component in self.parts.items()}

    def relaxed_sample(self) -> Value:
        return {name: component.relaxed_sample() for name, component in self.parts.items()}

    def log_prob(self, value: Value) -> Tensor:
        return torch.stack([component.log_prob(value[name]) for name, component in self.parts.items()]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([component.entropy() for component in self.parts.values()]).sum(0)

    def _compute_kl(self, other: Self) -> Tensor:
        return torch.stack([component.kl(other.parts[name]) for name, component in self.parts.items()]).sum(0)


def flat_size(spec: Spec, continuous: type[ActionDistribution] = Gaussian) -> int:
    """Return the number of network outputs per agent that `from_flat` needs.

    Args:
        spec: An action spec of any type.
        continuous: The distribution class for its boxes.
    """
    return sum(
        continuous.flat_size(leaf) if isinstance(leaf, Box) else leaf.num_discrete_actions for _, leaf in spec.leaves()
    )


def from_flat(
    spec: Spec, flat: Tensor, mask: Tensor | None = None, continuous: type[ActionDistribution] = Gaussian
) -> ActionDistribution:
    """Build the distribution that matches `spec` from a network's output.

    Args:
        spec: An action spec of any type.
        flat: `[*batch, agent, flat_size(spec, continuous)]`.
        mask: Bool `[*batch, agent, num_discrete_actions]`, true for valid actions.
        continuous: The distribution class for the boxes of `spec`.

    Raises:
        UsageError: If the last axis of `flat` has the wrong size.
    """
    expected_size = flat_size(spec, continuous)
    if flat.shape[-1] != expected_size:
        raise UsageError(f"{spec} needs {expected_size} outputs per agent, not {flat.shape[-1]}.")
    if isinstance(spec, specs.Composite):
        return Composite.from_flat(spec, flat, mask=mask, continuous=continuous)
    if isinstance(spec, specs.Discrete):
        return Categorical.from_flat(spec, flat, mask)
    if isinstance(spec, specs.MultiDiscrete):
        return MultiCategorical.from_flat(spec, flat, mask)
    return continuous.from_flat(spec, flat)


def sample_with_entropy(spec: Spec, distribution: Any) -> tuple[Value, Value, Tensor]:
    """Sample an action, and estimate the entropy, as SAC and Dreamer need them.

    Returns:
        The sample, which is reparameterised where it is continuous; the same sample with the action probabilities in
        place of its discrete components; and the entropy `[*batch, agent]`. The entropy is exact for discrete
        components. For continuous ones it is a one-sample estimate, for actions rescaled to [-1, 1].
    """
    if isinstance(spec, specs.Composite):
        actions = {}
        expected_actions = {}
        entropies = []
        for name in spec:
            actions[name], expected_actions[name], entropy = sample_with_entropy(spec[name], distribution.parts[name])
            entropies.append(entropy)
        return actions, expected_actions, torch.stack(entropies).sum(0)
    if not isinstance(spec, Box):
        return distribution.sample(), distribution.probs, distribution.entropy()
    action = distribution.rsample()
    log_scale = spec.scale.clamp(min=MIN_ACTION_SCALE).log().flatten(1).sum(1)
    return action, action, -distribution.log_prob(action) - log_scale


def _split_shape(values: Tensor, event_axes: int) -> tuple[torch.Size, torch.Size]:
    """Return the batch shape and the event shape of `values`."""
    batch_axes = values.ndim - event_axes
    return values.shape[:batch_axes], values.shape[batch_axes:]


def _reshape_to_spec(spec: Box, flat: Tensor) -> Tensor:
    return flat.reshape(*flat.shape[:-1], *spec.shape[1:])


def _compute_mean_and_std(spec: Box, flat: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = flat.chunk(2, -1)
    return _reshape_to_spec(spec, mean), _reshape_to_spec(spec, log_std.clamp(*LOG_STD_RANGE).exp())


def _compute_scaled_mean_and_std(spec: Box, flat: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and the standard deviation in the action's units."""
    mean, std = _compute_mean_and_std(spec, flat)
    return spec.center + spec.scale * mean, spec.scale.clamp(min=MIN_ACTION_SCALE) * std
