"""Direct calls on large arrays."""

import jax
import numpy as np
import operations
import oracle
import pytest

import jaxgauss as jg


def test_a_shared_covariance_stays_shared(rng):
    cov, values = oracle.covariances(rng, (), 3), rng.standard_normal((5001, 2))[::-1, ::2]
    given = jg.Gaussian.from_cov(0, cov).condition([1], values)
    assert given.parameters["lower"].shape == (1, 2, 2)
    oracle.assert_close(given.mean, oracle.condition(np.zeros(3), cov, [1], values)[0], 200)


def test_a_fault_is_named_by_its_place_in_the_whole_batch():
    cov = np.tile(np.eye(3, dtype=np.float32), (1003, 1, 1))
    cov[1001] = -1
    with pytest.raises(ValueError, match="position 1001"):
        jg.logpdf(np.zeros(3), np.zeros(3), cov)


def test_results_stay_where_the_input_was_committed_and_can_be_donated(rng):
    cov = oracle.covariances(rng, (1003,), 3).astype(np.float32)
    for committed in (False, True):
        placed = jax.device_put(cov, jax.devices()[0] if committed else None)
        lower = jg.Gaussian.from_cov(0, placed).parameters["lower"]
        assert lower.committed == committed
        doubled = jax.jit(lambda a: 2 * a, donate_argnums=0)(lower)
        oracle.assert_close(doubled, 2 * np.linalg.cholesky(cov.astype(float)), 200)


def test_a_long_draw_has_the_numbers_of_a_plain_one(rng):
    count = 512 + 1
    operations.conform("sample", "full", operations.problem(rng, (count,), 3, dtype=np.float32))


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.int16])
def test_one_long_strided_host_array(rng, kind):
    x = (100 * rng.standard_normal((2, 2**19 + 3)) + 1000).astype(kind).T
    g = jg.fit(x).model
    mean, cov = oracle.moments(x.astype(float))
    oracle.assert_close((g.mean, g.cov), (mean, cov), 200)
    oracle.assert_close(g.score_samples(x)[-5:], oracle.logpdf(x[-5:], mean, cov), 200)
