import torch
from torch import nn

from marl.algorithms.target_networks import make_target_network, polyak_update
from marl.models.encoders import Normalizer


def test_target_network_is_frozen_and_shares_only_normalizers():
    source = nn.Sequential(Normalizer(3), nn.Linear(3, 2))
    target = make_target_network(source)
    assert target[0] is source[0]
    assert target[1].weight is not source[1].weight
    assert not any(parameter.requires_grad for parameter in target.parameters())
    assert all(parameter.requires_grad for parameter in source.parameters())


def test_polyak_update_interpolates_parameters_and_float_buffers():
    source = nn.BatchNorm1d(1)
    target = make_target_network(source)
    with torch.no_grad():
        source.weight.fill_(5)
        source.running_mean.fill_(8)
    polyak_update(target, source, tau=0.25)
    assert target.weight.item() == 0.75 * 1 + 0.25 * 5
    assert target.running_mean.item() == 0.75 * 0 + 0.25 * 8
