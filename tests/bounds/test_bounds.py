import numpy as np
import pytest
from scipy import stats

from safe_rl.bounds import confidence, cut, lower_bound, predicted_bound, upper_bound
from safe_rl.bounds.methods import METHODS

EXACT = [name for name, method in METHODS.items() if method.exact]


@pytest.mark.parametrize("delta", [1e-9, 0.05, 0.5, 0.99])
@pytest.mark.parametrize(
    ("ones", "n"),
    [(1, 1), (1, 2), (3, 10), (1, 5000), (70, 100), (9999, 10_000), (10_000, 10_000), (400, 10**6)],
)
def test_gaffke_is_clopper_pearson_on_binary_samples(ones, n, delta):
    x = np.arange(n) < ones
    expected = stats.beta.ppf(delta, ones, n - ones + 1)
    assert lower_bound(x, delta) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("n", [2, 7, 60, 400])
@pytest.mark.parametrize("sigma", [0.001, 1, 6, 40])
def test_gaffke_is_the_dirichlet_quantile(n, sigma):
    rng = np.random.default_rng(n)
    x = rng.lognormal(0, sigma, n)
    draws = rng.dirichlet(np.ones(n + 1), 40_000)[:, 1:] @ x
    assert np.mean(draws <= lower_bound(x, 0.05)) == pytest.approx(0.05, abs=0.004)


def test_gaffke_shifts_scales_and_survives_extremes():
    x = np.random.default_rng(0).gamma(2, size=50)
    assert lower_bound(3 * x - 7, 0.05, low=-7) == pytest.approx(3 * lower_bound(x, 0.05) - 7)
    assert lower_bound(x * 1e-200, 0.05) * 1e200 == pytest.approx(lower_bound(x, 0.05))
    assert lower_bound(np.zeros(9), 0.05) == 0
    # One huge sample among n bounds the mean at its share of the Beta(1, n) quantile.
    assert lower_bound([1e300, 1, 1], 0.05) == pytest.approx(1e300 * (1 - 0.95 ** (1 / 3)))


def test_gaffke_grows_with_each_sample_and_with_delta():
    rng = np.random.default_rng(1)
    for _ in range(40):
        x = rng.lognormal(0, rng.uniform(0.1, 4), rng.integers(1, 300))
        bound = lower_bound(x, 0.05)
        assert lower_bound(x, 0.01) < bound < lower_bound(x + (x == x.min()), 0.05)


def test_closed_forms_against_the_theorems_written_out():
    x = np.random.default_rng(2).uniform(2, 6, 300)
    n, delta, low, high = 300, 0.1, 1.0, 9.0
    log = np.log(2 / delta)
    pairs = ((x[:, None] - x) ** 2).sum()
    z = [low, *sorted(x)]
    groups = int(8 * np.log(np.exp(1 / 8) / (delta / 2)))
    per = n // groups
    median = np.median([x[i * per : (i + 1) * per].mean() for i in range(groups)])
    deviation = np.sqrt(pairs / 64 / (2 * n * (n - 1))) + np.sqrt(2 * log / (n - 1))
    expected = {
        "ch": x.mean() - 8 * np.sqrt(np.log(1 / delta) / (2 * n)),
        "mpeb": x.mean() - 7 * 8 * log / (3 * (n - 1)) - np.sqrt(log / (n - 1) * pairs) / n,
        "am": z[n]
        - sum((z[i + 1] - z[i]) * min(1, i / n + np.sqrt(log / (2 * n))) for i in range(n)),
        "bm": median - 8 * np.sqrt(192 * deviation**2 * (log + 1 / 8) / n),
        "ttest": stats.ttest_1samp(x, 0, alternative="greater").confidence_interval(0.9).low,
    }
    for method, value in expected.items():
        assert lower_bound(x, delta, method, low=low, high=high) == pytest.approx(value), method


def test_cut_with_a_threshold_a_sample_is_theorem_23():
    rng = np.random.default_rng(3)
    x, c, n, log = rng.gamma(2, 50, 200), rng.uniform(100, 300, 200), 200, np.log(2 / 0.05)
    z = np.minimum(x, c) / c
    root = np.sqrt(log / (n - 1) * ((z[:, None] - z) ** 2).sum())
    bound = lower_bound(x, 0.05, "cut", thresholds=c)
    assert bound == pytest.approx((z.sum() - 7 * n * log / (3 * (n - 1)) - root) / (1 / c).sum())
    assert confidence(x, bound, "cut", thresholds=c) == pytest.approx(0.95)


def test_cut_finds_a_threshold_near_the_best():
    x = np.random.default_rng(4).gamma(2, 50, 20_000)
    best = max(lower_bound(x[:16_000], 0.05, "cut", thresholds=c) for c in range(100, 900, 20))
    assert lower_bound(x, 0.05, "cut", seed=0) == pytest.approx(best, abs=1)


def test_cut_chooses_its_threshold_on_samples_that_it_does_not_test():
    x = np.random.default_rng(4).lognormal(2, 1.5, 500)
    spared, tested = np.split(np.random.default_rng(0).permutation(x), [100])
    c = cut.best_threshold(spared, 0.05, 400)
    assert c != cut.best_threshold(tested, 0.05, 400)
    assert lower_bound(x, 0.05, "cut", seed=0) == lower_bound(tested, 0.05, "cut", thresholds=c)


def test_betting_ends_where_the_wealth_peaks_at_one_over_delta():
    x = np.random.default_rng(7).exponential(size=200)
    m, stakes = lower_bound(x, 0.05, "betting"), 1 / (1 + np.exp(-np.linspace(-8, 4, 16)))
    wealth = np.cumprod(1 + stakes[:, None] * (x / m - 1), axis=1).mean(axis=0)
    assert wealth.max() == pytest.approx(20)


@pytest.mark.parametrize("n", [8, 5000])
def test_union_is_the_better_half(n):
    x = np.random.default_rng(5).gamma(2, 50, n)
    halves = [lower_bound(x, 0.025, method, seed=1) for method in ("cut", "am")]
    assert lower_bound(x, 0.05, "cut+am", seed=1) == max(halves)


def test_bca_agrees_with_scipy():
    x = np.random.default_rng(6).lognormal(size=80) - 3
    reference = stats.bootstrap(
        (x,), np.mean, n_resamples=50_000, alternative="greater", rng=np.random.default_rng(0)
    )
    ours = np.mean([lower_bound(x, 0.05, "bca", seed=seed) for seed in range(20)])
    assert ours == pytest.approx(reference.confidence_interval.low, abs=0.03 * stats.sem(x))
    assert lower_bound(np.full(10, 2.0), 0.05, "bca", seed=0) == 2


def test_bca_meets_the_t_test_on_many_samples():
    x = np.sort(np.random.default_rng(0).normal(size=70_000))
    assert lower_bound(x, 0.05, "bca", seed=0) == pytest.approx(
        lower_bound(x, 0.05, "ttest"), abs=0.15 * stats.sem(x)
    )


def test_betting_holds_at_every_moment_and_never_falls():
    rng = np.random.default_rng(7)
    errors = sum(lower_bound(rng.random(300) < 0.3, 0.2, "betting") > 0.3 for _ in range(300))
    assert 0 < errors <= stats.binom.ppf(0.999, 300, 0.2)
    x = np.append(np.ones(50), np.zeros(50))
    assert lower_bound(x, 0.05, "betting") == pytest.approx(lower_bound(x[:50], 0.05, "betting"))
    assert lower_bound(x[:50], 0.05, "betting") > 0.88


@pytest.mark.parametrize("method", EXACT)
def test_exact_bounds_allow_for_a_rare_large_loss(method):
    rng = np.random.default_rng(8)
    bounds = [
        lower_bound(rng.random(60) > 0.02, 0.05, method, high=1, seed=rng) for _ in range(100)
    ]
    assert np.mean(np.array(bounds) > 0.98) <= 0.05


@pytest.mark.parametrize("method", METHODS)
def test_confidence_inverts_the_bound(method):
    x = np.random.default_rng(9).uniform(0.3, 1, 3000)
    bound = lower_bound(x, 0.05, method, high=1, seed=0)
    # The methods that draw use other draws for the confidence.
    tolerance = 0.04 if method in ("cut", "cut+am", "bca") else 1e-6
    assert confidence(x, bound, method, high=1, seed=0) == pytest.approx(0.95, abs=tolerance)


def test_upper_bound_is_clopper_pearson():
    assert upper_bound(np.arange(40) < 9, 0.05, high=1) == pytest.approx(
        stats.beta.ppf(0.95, 10, 31)
    )


@pytest.mark.parametrize("method", ["gaffke", "cut", "ttest", "bca"])
def test_prediction_has_the_width_of_the_later_bound(method):
    rng = np.random.default_rng(10)
    few, many = rng.gamma(2, 1, 4000), rng.gamma(2, 1, 16_000)
    predicted = few.mean() - predicted_bound(few, 0.05, method, size=16_000, seed=0)
    assert predicted == pytest.approx(
        many.mean() - lower_bound(many, 0.05, method, seed=0), rel=0.3
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"delta": 0}, "delta"),
        ({"delta": 1.5}, "delta"),
        ({"delta": np.nan}, "delta"),
        ({"x": []}, "too few"),
        ({"x": [1, np.nan]}, "NaN"),
        ({"x": [1, -1]}, "below low"),
        ({"method": "ch"}, "needs high"),
        ({"method": "mpeb", "high": 1}, "at least every sample"),
        ({"method": "hoeffding"}, "choose from"),
        ({"thresholds": 2}, "method='cut'"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        lower_bound(**{"x": [1, 2], "delta": 0.05} | arguments)
