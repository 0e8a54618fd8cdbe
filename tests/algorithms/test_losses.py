import torch

from marl.algorithms.losses import compute_td_target


def test_td_target_bootstraps_unless_terminated():
    td_target = compute_td_target(
        reward=torch.tensor([1.0, 2.0]),
        next_value=torch.tensor([10.0, torch.inf]),
        terminated=torch.tensor([False, True]),
        gamma=0.5,
    )
    assert td_target.tolist() == [6, 2]
