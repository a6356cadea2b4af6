"""A large direct call runs in pieces, and must give what the whole program does."""

import jax
import numpy as np
import operations
import oracle
import pytest

import jaxgauss as jg
from jaxgauss import host
from jaxgauss.kernels import routes
from jaxgauss.kernels.engine import cores


@pytest.fixture
def small_pieces(monkeypatch):
    """Gives the list of the pieces' starts, one entry for each call that was split."""
    monkeypatch.setattr(routes, "LEAST_SPLIT", 1000)
    monkeypatch.setattr(routes, "PIECE_BYTES", (2**10, 2**14))
    monkeypatch.setattr(routes, "FRESH_BYTES", 0)
    cores._plan.cache_clear()
    seen, starts = [], cores._starts
    monkeypatch.setattr(cores, "_starts", lambda *a: seen.append(starts(*a)) or seen[-1])
    if jax.default_backend() != "cpu":
        pytest.skip("only a CPU runs pieces")
    yield seen
    cores._plan.cache_clear()


@pytest.mark.parametrize("count", [1, 2, 7, 64])
def test_pieces_cover_the_batch(monkeypatch, rng, count):
    monkeypatch.setattr(host, "CORES", count)
    for length, stride in np.exp(rng.uniform(np.log(4), np.log(10**5), (300, 2))).astype(int):
        starts, span = cores._starts(length, length * stride * 4, stride * 4)
        assert starts[0] == 0 and starts[-1] + span == length and span >= 2
        assert all(0 < gap <= span for gap in np.diff(starts))


@pytest.mark.parametrize("name", ["logpdf", "condition", "fit"])
def test_pieces_against_the_dense_formulas(small_pieces, rng, dtype, name):
    operations.conform(name, "full", operations.problem(rng, (1, 1003), 3, dtype=dtype))
    assert any(len(starts) > 1 for starts, _ in small_pieces)


def test_a_shared_covariance_stays_shared(small_pieces, rng):
    cov, values = oracle.covariances(rng, (), 3), rng.standard_normal((5001, 2))[::-1, ::2]
    given = jg.Gaussian.from_cov(0, cov).condition([1], values)
    assert small_pieces and given.parameters["lower"].shape == (1, 2, 2)
    oracle.assert_close(given.mean, oracle.condition(np.zeros(3), cov, [1], values)[0], 200)


def test_a_fault_is_named_by_its_place_in_the_whole_batch(small_pieces):
    cov = np.tile(np.eye(3, dtype=np.float32), (1003, 1, 1))
    cov[1001] = -1
    with pytest.raises(ValueError, match="position 1001"):
        jg.logpdf(np.zeros(3), np.zeros(3), cov)
    assert small_pieces


def test_results_stay_where_the_input_was_committed_and_can_be_donated(small_pieces, rng):
    cov = oracle.covariances(rng, (1003,), 3).astype(np.float32)
    for committed in (False, True):
        placed = jax.device_put(cov, jax.devices()[0] if committed else None)
        lower = jg.Gaussian.from_cov(0, placed).parameters["lower"]
        assert lower.committed == committed
        doubled = jax.jit(lambda a: 2 * a, donate_argnums=0)(lower)
        oracle.assert_close(doubled, 2 * np.linalg.cholesky(cov.astype(float)), 200)


def test_a_fused_loop_of_odd_length_scores_its_last_problems(rng):
    count = 8 * routes.UNSHARED_LOOP + 1
    operations.conform("logpdf", "full", operations.problem(rng, (count,), 2, dtype=np.float32))


def test_a_long_draw_has_the_numbers_of_a_plain_one(rng):
    count = routes.UNSHARED_LOOP + 1
    operations.conform("sample", "full", operations.problem(rng, (count,), 3, dtype=np.float32))


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int16])
def test_one_long_strided_host_array(rng, kind):
    x = (100 * rng.standard_normal((2, 2**19 + 3)) + 1000).astype(kind).T
    g = jg.fit(x).model
    mean, cov = oracle.moments(x.astype(float))
    oracle.assert_close((g.mean, g.cov), (mean, cov), 200)
    oracle.assert_close(g.score_samples(x)[-5:], oracle.logpdf(x[-5:], mean, cov), 200)
