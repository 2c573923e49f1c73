import numpy as np
import pytest
from scipy import stats

from shear_lmeval.report import statistics
from shear_lmeval.report.statistics import Part, holm, paired, score_interval, sign_flip_p, welch_p


def parts(*rows):
    return [Part.of(np.array(rows, float))]


@pytest.mark.parametrize(("fixed", "broken"), [(0, 1), (6, 0), (5, 5), (16, 6), (59, 121), (700, 610)])
def test_mcnemar_matches_scipy(fixed, broken):
    ours, theirs = [1] * fixed + [0] * broken + [1, 0] * 9, [0] * fixed + [1] * broken + [1, 0] * 9
    result = paired(parts(ours), parts(theirs), share=True)
    assert (result.exact, result.higher, result.lower) == (True, fixed, broken)
    assert result.p == pytest.approx(stats.binomtest(fixed, fixed + broken).pvalue)


def test_runs_that_agree_still_leave_doubt():
    result = paired(parts([1, 0] * 15), parts([1, 0] * 15), share=True)
    assert result.p == 1
    assert result.interval == pytest.approx((-0.092, 0.092), abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_the_permutation_test_matches_scipys_full_count(seed):
    a, b = np.random.default_rng(seed).random((2, 4, 13)) < [[[0.6]], [[0.4]]]
    gaps = a.mean(0) - b.mean(0)
    expected = stats.permutation_test([gaps], np.sum, permutation_type="samples", n_resamples=np.inf).pvalue
    result = paired(parts(*a), parts(*b), share=True)
    assert not result.exact
    assert result.p == pytest.approx(expected, abs=4 * (expected / 1e5) ** 0.5)


@pytest.mark.parametrize(("right", "n"), [(0, 30), (1, 1), (7, 30), (30, 30), (611, 1319)])
def test_a_share_has_wilsons_interval(right, n):
    expected = stats.binomtest(right, n).proportion_ci(method="wilson")
    assert score_interval(parts([1] * right + [0] * (n - right)), True) == pytest.approx(tuple(expected))


def test_other_scores_have_students_intervals():
    a, b = np.random.default_rng(0).normal(5, 2, (2, 12))
    assert score_interval(parts(a), False) == pytest.approx(stats.ttest_1samp(a, 0).confidence_interval())
    expected = stats.ttest_rel(a, b).confidence_interval()
    assert paired(parts(a), parts(b), False).interval == pytest.approx(expected)


def test_welch_matches_scipy():
    a, b = [0.30, 0.37, 0.27, 0.4], [0.2, 0.27, 0.23]
    assert welch_p(a, b) == pytest.approx(stats.ttest_ind(a, b, equal_var=False).pvalue)
    assert welch_p([0.3], b) is None
    assert welch_p([0.3, 0.3], [0.2, 0.2]) is None


def test_holm():
    assert holm([0.04, 0.01, 0.03, 0.005, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.025, 0.6])
    assert holm([0.7, 0.6]) == [1, 1]
    assert holm([]) == []


def test_a_group_weighs_its_tasks():
    big, small = np.ones((1, 1000)), np.zeros((1, 10))
    ours = [Part.of(big, 0.5), Part.of(small + np.eye(1, 10), 0.5)]
    result = paired(ours, [Part.of(big, 0.5), Part.of(small, 0.5)], True)
    assert statistics.score(ours) == pytest.approx(0.55)
    assert result.p == 1 and result.interval[0] < 0 and result.interval[1] > 0.1


@pytest.mark.parametrize(
    ("problems", "runs", "difficulty"),
    [(30, (1, 1), (0.5, 1)), (300, (1, 1), (1, 1)), (30, (8, 8), (0.5, 1)), (30, (1, 16), (5, 45))],
)
def test_a_true_null_is_rejected_no_more_often_than_claimed(problems, runs, difficulty, monkeypatch):
    monkeypatch.setattr(statistics, "DRAWS", 999)
    random, ps, covered = np.random.default_rng(0), [], []
    for _ in range(1500):
        chance = random.beta(*difficulty, problems)
        a, b = (parts(*(random.random((k, problems)) < chance)) for k in runs)
        result = paired(a, b, True)
        ps.append(result.p)
        low, high = score_interval(b, True)
        covered.append(
            [result.interval[0] <= 0 <= result.interval[1], low <= stats.beta.mean(*difficulty) <= high]
        )
    for rejected in np.array(ps) < 0.05, [min(holm(five)) < 0.05 for five in np.reshape(ps, (-1, 5))]:
        assert sum(rejected) <= stats.binom.ppf(0.99, len(rejected), 0.05)  # what a rate of 5% would allow
    assert np.mean(covered, 0).min() >= 0.93


def test_a_real_gain_is_found():
    random = np.random.default_rng(0)
    chance = random.beta(0.5, 1, 100) * 0.85
    a, b = random.random((2, 8, 100)) < [[chance + 0.15], [chance]]
    result = paired(parts(*a), parts(*b), True)
    assert result.p < 0.001 and 0 < result.interval[0] < 0.15 < result.interval[1]
    assert sign_flip_p(np.zeros(5)) == 1
