"""Prints the tables of docs/scenarios.md. Run it as `python -m tests.scenarios.print_scripted_results`."""

import itertools

from tests.support.scenario_rollouts import SCENARIO_NAMES, compute_frequency, get_groups, make_vmas_env, run_episodes

EPISODE_COUNT = 2000


def print_scripted_results():
    for name in SCENARIO_NAMES:
        groups = list(get_groups(make_vmas_env(name)))
        for policies in itertools.product(["scripted", "random"], repeat=len(groups)):
            policy_by_group = dict(zip(groups, policies, strict=True))
            scripted_groups = [group for group, policy in policy_by_group.items() if policy == "scripted"]
            results, lengths = run_episodes(name, scripted_groups, EPISODE_COUNT)
            rates = " ".join(f"{value:+d}: {compute_frequency(results, value):6.1%}" for value in (1, 0, -1))
            print(f"{name:17}{policy_by_group!s:50}{rates}  steps {lengths.mean():5.1f}")


if __name__ == "__main__":
    print_scripted_results()
