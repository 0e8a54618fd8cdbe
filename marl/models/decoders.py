"""Observation decoders, which reconstruct an observation from one feature vector per agent."""

import math
from typing import cast

from torch import Tensor, nn

from marl.models.encoders import CNN, MAX_FEATURE_MAP_SIZE, Encoder
from marl.models.mlp import MLP
from marl.specs import Key, Spec, Value, get_nested

Reconstruction = dict[Key | None, Tensor]
"""The output of a `Decoder`.

The key None holds all leaves other than images, normalised, as `[*batch, agent, feature]`. Each image is under its own
key, with values in [0, 1], as `[*batch, agent, channel, height, width]`.
"""


def make_reconstruction_targets(encoder: Encoder, observation: Value) -> Reconstruction:
    """Return `observation` in the form in which a `Decoder` for `encoder` reconstructs it."""
    targets: Reconstruction = {}
    if encoder.vectors:
        targets[None] = encoder.normalizer(encoder.flatten_vectors(observation))
    for key, cnn in _get_cnns_by_key(encoder).items():
        targets[key] = cnn.preprocess_images(get_nested(observation, key))
    return targets


class Decoder(nn.Module):
    """Maps features `[*batch, agent, input_size]` to a `Reconstruction`.

    Args:
        spec: The group's observation spec.
        encoder: The encoder whose inputs are reconstructed.
        network: The architecture that decodes the leaves other than images.
        input_size: The size of one agent's feature vector.
    """

    def __init__(self, spec: Spec, encoder: Encoder, network: MLP, input_size: int) -> None:
        super().__init__()
        self._keys: list[Key | None] = []
        self.networks = nn.ModuleList()
        vector_size = len(encoder.normalizer.mean)
        if vector_size:
            self._keys.append(None)
            self.networks.append(network(input_size, vector_size, spec.shape[0]))
        for key, cnn in _get_cnns_by_key(encoder).items():
            self._keys.append(key)
            self.networks.append(ConvDecoder(input_size, cnn.image_shape))

    def forward(self, features: Tensor) -> Reconstruction:
        return {key: network(features) for key, network in zip(self._keys, self.networks, strict=True)}


class ConvDecoder(nn.Module):
    """Projects a vector onto a small feature map, and upsamples that by transposed convolutions.

    Args:
        input_size: The size of the vector.
        image_shape: The output's `[channel, height, width]`.
    """

    def __init__(self, input_size: int, image_shape: tuple[int, ...]) -> None:
        super().__init__()
        channels, height, width = image_shape
        self._height = height
        self._width = width
        # The layers are created from the image back to the smallest feature map.
        upsampling: list[nn.Module] = []
        while not upsampling or max(height, width) > MAX_FEATURE_MAP_SIZE:
            input_channels = 32 if upsampling else 16
            upsampling = [nn.ReLU(), nn.ConvTranspose2d(input_channels, channels, kernel_size=2, stride=2), *upsampling]
            channels = input_channels
            height = math.ceil(height / 2)
            width = math.ceil(width / 2)
        projection = nn.Linear(input_size, channels * height * width)
        self.layers = nn.Sequential(projection, nn.Unflatten(1, (channels, height, width)), *upsampling)

    def forward(self, features: Tensor) -> Tensor:
        images = self.layers(features.flatten(0, -2))
        cropped = images[..., : self._height, : self._width]
        return cropped.unflatten(0, features.shape[:-1])


def _get_cnns_by_key(encoder: Encoder) -> dict[Key, CNN]:
    return dict(zip(encoder.image_keys, cast(list[CNN], encoder.cnns), strict=True))
