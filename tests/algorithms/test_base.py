import pytest

import marl
from marl import MADDPG, MASAC, Task, UsageError
from tests.support.toy_scenarios import Counting


@pytest.fixture(scope="module")
def env():
    return Task(Counting).make(1)


@pytest.fixture(scope="module")
def policy(env):
    return MADDPG().loss(env, "agent").policy


def test_learner_without_logged_names_has_no_metrics(policy):
    assert marl.Learner(policy, policy, watches=[], logged=[]).get_metrics() == {}


def test_incompatible_start_from_raises_usage_error(env, policy):
    with pytest.raises(UsageError, match=r"start_from must be a policy.*not 3"):
        MADDPG(start_from=3).learner(env, "agent")
    with pytest.raises(UsageError, match="another family"):
        MASAC(start_from=policy).learner(env, "agent")
    with pytest.raises(UsageError, match=r"memory=8 conflicts with start_from.*Omit memory"):
        MADDPG(start_from=policy, memory=8).learner(env, "agent")
