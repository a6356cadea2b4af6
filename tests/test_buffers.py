"""A caller may overwrite its NumPy arrays as soon as a call has returned."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import public_calls
import pytest

import jaxgauss as jg

slow = pytest.mark.exhaustive
_square = jax.jit(lambda a: (a @ a).sum())


def busy():
    """Programs queue up behind this one, so any late read comes after the caller's next write."""
    return _square(jnp.ones((600, 600)))


def aligned(a):
    """A copy that XLA can read where it lies."""
    block = np.empty(a.nbytes + 64, np.uint8)
    copy = np.ndarray(a.shape, a.dtype, block, -block.ctypes.data % 64)
    copy[...] = a
    return copy


def unmoved(function, arrays, buffer=aligned):
    """The result, which must not change if the arrays are then overwritten."""
    expected = jax.tree.map(np.array, function(jax.tree.map(buffer, arrays)))
    for _ in range(3):
        buffers = jax.tree.map(buffer, arrays)
        busy()
        result = function(buffers)
        for a in jax.tree.leaves(buffers):
            a[...] = 0
        jax.tree.map(np.testing.assert_array_equal, result, expected)
    return result


@pytest.mark.parametrize("rows", [100, pytest.param(20_000, marks=slow)])
def test_a_refilled_buffer(rng, rows):
    noise = rng.standard_normal((rows, 2)).astype(np.float32)
    buffer, g = aligned(noise), jg.Gaussian.isotropic(np.zeros(2, np.float32), 1)
    moments, scores = [], []
    for mean in range(8):
        for results, function in [(moments, jg.Moments.from_data), (scores, g.score_samples)]:
            buffer[...] = noise + mean
            busy()
            results.append(function(buffer))
            buffer[...] = np.nan
    for mean, (part, score) in enumerate(zip(moments, scores, strict=True)):
        np.testing.assert_allclose(part.mean, noise.mean(0, float) + mean, atol=1e-5)
        oracle.assert_close(score, oracle.logpdf(noise + mean, np.zeros(2), np.eye(2)), 200)


@slow
@pytest.mark.parametrize("name", public_calls.TAKE_ARRAYS)
def test_every_function(rng, name):
    # Some of these arrays are small enough to be copied, and the others are waited for.
    arrays, models = public_calls.arrays(rng, 9000), public_calls.models()
    unmoved(lambda buffers: public_calls.call(name, buffers | models), arrays)


@pytest.mark.parametrize("rows", [20_000, pytest.param(600_000, marks=slow)])
@pytest.mark.parametrize("kind", ["plain", "offset", "strided", "read-only", "memmap"])
def test_every_kind_of_buffer(rng, tmp_path, kind, rows):
    def buffer(a):
        if kind == "memmap":
            made = np.memmap(tmp_path / "rows", a.dtype, "w+", shape=a.shape)
        else:
            long = aligned(np.concatenate([a, a]))
            made = {"offset": long[1 : rows + 1], "strided": long[::2]}.get(kind, long[:rows])
        made[...] = a
        return made

    def score(a):
        return g.score_samples(np.broadcast_to(a, a.shape) if kind == "read-only" else a)

    x = rng.standard_normal((rows, 2)).astype(np.float32)
    g = jg.Gaussian.isotropic(np.zeros(2, np.float32), 1)
    oracle.assert_close(unmoved(score, x, buffer), oracle.logpdf(x, np.zeros(2), np.eye(2)), 200)


@slow
@pytest.mark.parametrize("rows", [100, 20_000])
def test_a_backward_pass_sees_the_rows_of_the_forward_one(rng, rows):
    x = rng.standard_normal((rows, 2)).astype(np.float32) + 1
    buffer = aligned(x)
    _, pull = jax.vjp(lambda mean: jg.logpdf(buffer, mean, np.eye(2)).sum(), jnp.zeros(2))
    buffer[...] = 0
    np.testing.assert_allclose(pull(jnp.ones(()))[0], x.sum(0, float), rtol=1e-4)


@slow
def test_a_stream_may_reuse_its_buffer(rng):
    x = rng.standard_normal((8, 100, 2)).astype(np.float32)
    x += np.arange(8, dtype=np.float32)[:, None, None]
    buffer = aligned(x[0])

    def chunks():
        for chunk in x:
            buffer[...] = chunk
            yield buffer
        buffer[...] = np.nan

    g = jg.fit_stream(chunks(), covariance="diagonal").model
    rows = x.reshape(-1, 2).astype(float)
    oracle.assert_close((g.mean, g.variance), (rows.mean(0), rows.var(0)), 200)
