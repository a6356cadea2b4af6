"""`fit_rolling`, `fit_decaying` and `Moments.decay`, against pandas and float64."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import jaxgauss as jg
from jaxgauss.kernels.moments import windows

OK = jg.Status.OK


def cut(x, window, step=1):
    return sliding_window_view(np.asarray(x, float), window, -2).mT[..., ::step, :, :]


def assert_moments(g, mean, cov, tolerance=2e-5):
    """In units of each window's own deviations."""
    spread = np.sqrt(cov.diagonal(0, -2, -1))
    assert (abs(g.mean - mean) <= tolerance * spread + 1e-7 * abs(mean)).all()
    assert (abs(g.cov - cov) <= tolerance * spread[..., None] * spread[..., None, :]).all()


def test_rolling_is_pandas(rng, dtype):
    frame = pd.DataFrame(rng.standard_normal((90, 3)).astype(dtype).cumsum(0), columns=list("abc"))
    fit, theirs = jg.fit_rolling(frame, 20, ddof=1), frame.rolling(20)
    assert fit.model.columns == ("a", "b", "c") and fit.model.dtype == dtype
    cov = theirs.cov().to_numpy().reshape(90, 3, 3)
    assert_moments(fit.model, theirs.mean().to_numpy()[19:], cov[19:])
    np.testing.assert_array_equal(fit.count, np.full(71, 20))


def test_decaying_is_pandas_and_starts_without_a_warning(rng, dtype):
    frame = pd.DataFrame(rng.standard_normal((90, 3)).astype(dtype).cumsum(0))
    frame.iloc[[0, 30, 31]] = np.nan
    fit, theirs = jg.fit_decaying(frame, 7.5, ddof=1, missing="drop"), frame.ewm(halflife=7.5)
    cov = theirs.cov().to_numpy().reshape(90, 3, 3)
    assert_moments(fit.model[2:], theirs.mean().to_numpy()[2:], cov[2:])
    assert fit.status[:5].tolist() == [jg.Status.EMPTY] * 2 + [jg.Status.SINGULAR] * 2 + [OK]


@pytest.mark.parametrize(
    ("window", "step"),
    [
        (9, 2),
        (12, 4),
        *(
            pytest.param(*pair, marks=pytest.mark.exhaustive)
            for pair in [(61, 1), (60, 1), (10, 10), (5, 20), (35, 1), (34, 3), (7, 100)]
        ),
    ],
)
def test_any_window_and_step(monkeypatch, rng, window, step):
    monkeypatch.setattr(windows, "_CHUNK", 8)
    x = rng.standard_normal((2, 61, 2), np.float32)
    assert_moments(
        jg.fit_rolling(x, window, step=step).model, *oracle.moments(cut(x, window, step))
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options",
    [
        {"covariance": "diagonal"},
        {"covariance": "isotropic"},
        {"shrinkage": "oas"},
        {"mean": [1, 2]},
    ],
)
def test_options_are_those_of_fit(rng, options):
    x, weights = rng.standard_normal((3, 40, 2), np.float32), rng.integers(1, 4, 40)
    weights[5], x[:, 5] = 0, np.nan
    ages = np.subtract.outer(np.arange(40), np.arange(40))
    decayed = np.where(ages >= 0, weights * 0.5 ** (ages / 6), 0)
    pairs = [
        (
            jg.fit_rolling(x, 11, weights=weights, **options),
            jg.fit(cut(x, 11), weights=sliding_window_view(weights, 11), **options),
        ),
        (
            jax.tree.map(lambda a: a[:, 4:], jg.fit_decaying(x, 6, weights=weights, **options)),
            jg.fit(x[:, None], weights=decayed[4:], **options),
        ),
    ]
    for found, wanted in pairs:
        assert found.model.kind == wanted.model.kind
        assert_moments(found.model, np.asarray(wanted.model.mean), np.asarray(wanted.model.cov))
        np.testing.assert_allclose(found.log_likelihood, wanted.log_likelihood, 1e-4)


@pytest.mark.parametrize("bad", [1e8, np.nan, np.inf])
def test_what_has_left_the_window_has_no_effect(rng, bad):
    x = rng.standard_normal((2, 90, 3), np.float32)
    spoilt, fit = x.copy(), jax.jit(lambda x: jg.fit_rolling(x, 20))
    spoilt[0, 45] = bad
    clean, found = fit(x), fit(spoilt)
    outside = np.ones((2, 71), bool)
    outside[0, 26:46] = False
    np.testing.assert_array_equal(found.model.cov[outside], clean.model.cov[outside])
    assert (found.status[outside] == OK).all()
    assert bad == 1e8 or (found.status[~outside] == jg.Status.NON_FINITE).all()


def test_a_spike_decays_and_a_nan_is_reported(rng):
    x = rng.standard_normal((400, 2), np.float32)
    spoilt = x.copy()
    spoilt[20] = 1e8
    clean, found = jax.jit(lambda x: jg.fit_decaying(x, 3))(np.stack([x, spoilt])).model[:, 300:]
    assert_moments(found, np.asarray(clean.mean), np.asarray(clean.cov))
    spoilt[20] = np.nan
    with pytest.warns(jg.FitWarning, match="380 NON_FINITE"):
        jg.fit_decaying(spoilt, 3)


@pytest.mark.exhaustive
def test_hard_windows(rng):
    turn = np.linalg.qr(rng.standard_normal((4, 4))).Q * np.logspace(0, -4, 4)
    x = (rng.standard_normal((300, 4)) @ turn.T).astype(np.float32)
    wanted = np.linalg.slogdet(oracle.moments(cut(x, 50))[1])[1]
    pivots = np.asarray(jg.fit_rolling(x, 50).model.cholesky).diagonal(0, -2, -1)
    np.testing.assert_allclose(2 * np.log(pivots).sum(-1), wanted, atol=0.01)
    x[:, 3], x[100:200, 0] = x[:, 1], 7
    with pytest.warns(jg.FitWarning, match="251 SINGULAR"):
        assert not jg.fit_rolling(x, 50).model.variance[100:151, 0].any()
    with pytest.warns(jg.FitWarning, match="296 SINGULAR"):
        jg.fit_decaying(x, 50)


@pytest.mark.exhaustive
def test_float64_that_wanders_keeps_its_digits(rng):
    x = rng.standard_normal((300, 2)) + np.repeat([1e5, 0, 1e5], 100)[:, None]
    cov = oracle.moments(cut(x, 25, 25))[1]
    np.testing.assert_allclose(jg.fit_rolling(x, 25, step=25).model.cov, cov, atol=1e-5)


@pytest.mark.exhaustive
def test_a_million_rows_in_float32(rng):
    x = rng.standard_normal((10**6, 2), np.float32) + 100
    ends = [jg.fit_rolling(x, 700_001).model[-1], jg.fit_decaying(x, 3e5).model[-1]]
    assert_moments(ends[0], *oracle.moments(x[-700_001:].astype(float)), 1e-4)
    weights = 0.5 ** (np.arange(10**6)[::-1] / 3e5)
    wanted = np.average(x, 0, weights), np.cov(x.T, aweights=weights, ddof=0)
    assert_moments(ends[1], *wanted, 1e-4)


@pytest.mark.exhaustive
def test_gradients(rng, x64):
    x, direction = rng.standard_normal((2, 30, 2))
    x[0] = np.nan

    def total(t):
        moved = x + t * direction
        fits = jg.fit_rolling(moved, 8), jg.fit_decaying(moved[1:], 4 + t)
        return sum(jnp.sum(fit.model.cov[4:] ** 2) + fit.model.mean[4:].sum() for fit in fits)

    total = jax.jit(total)
    np.testing.assert_allclose(jax.grad(total)(0.0), (total(1e-6) - total(-1e-6)) / 2e-6, 1e-6)


def test_moments_decay(rng):
    old, new = rng.standard_normal((2, 30, 2), np.float32)
    first, second = map(jg.Moments.from_data, (old + 3, new))
    factors = np.array([0.9, 0.2, 0])
    found = first.decay(factors).merge(second).fit()
    weights = np.concatenate([np.tile(factors[:, None], 30), np.ones((3, 30))], 1)
    wanted = jg.fit(np.concatenate([old + 3, new]), weights=weights).model
    assert_moments(found.model, np.asarray(wanted.mean), np.asarray(wanted.cov))
    np.testing.assert_allclose(found.count, weights.sum(1), 1e-6)
    with pytest.raises(ValueError, match="factor is not between 0 and 1"):
        first.decay(1.5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("factor", "count"), [(1 - 1e-7, 10**5), (0.5, 500)])
def test_many_decays_neither_drift_nor_underflow(rng, factor, count):
    first = jg.Moments.from_data(rng.standard_normal((30, 2), np.float32))
    last = jax.lax.fori_loop(0, count, lambda _, own: own.decay(factor), first)
    np.testing.assert_allclose(last.fit().model.cov, first.fit().model.cov, 1e-4)
    np.testing.assert_allclose(last.count, 30 * factor**count, 1e-5, 1e-30)


def test_errors():
    with pytest.raises(ValueError, match=r"only 5 rows.*then time"):
        jg.fit_rolling(np.ones((100, 5, 2)), 20)
    with pytest.raises(ValueError, match="halflife must be above 0"):
        jg.fit_decaying(np.ones((5, 2)), 0)
    with pytest.raises(ValueError, match="reads the rows many times"):
        jg.fit_rolling(np.ones((5, 2)), 2, missing="em")
