import itertools

from tests.support.pairwise import make_pairwise_cases


def test_cases_cover_every_pair_with_fewer_cases_than_the_product():
    axes = [range(4), "abc", [True, None]]
    cases = make_pairwise_cases(number=axes[0], letter=axes[1], flag=axes[2])
    for first, second in itertools.combinations(range(3), 2):
        assert {(case[first], case[second]) for case in cases} == set(itertools.product(axes[first], axes[second]))
    assert len(cases) < 4 * 3 * 2
