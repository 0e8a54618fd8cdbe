import pytest

from marl.envs.vmas.reset import sampling_plan
from marl.envs.vmas.reset.dependency_tracker import NotEquivalentError


@pytest.fixture(autouse=True)
def skip_reset_analysis(monkeypatch):
    """Reset toy scenarios with their one-env reset, since analysing it takes longer than a short run."""

    def reject_proof(simulator, factory):
        raise NotEquivalentError("the test skips the analysis")

    monkeypatch.setattr(sampling_plan, "prove_resets_equivalent", reject_proof)
