import pytest
import torch


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)
