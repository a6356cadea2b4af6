"""Generated code against XLA and NumPy, operation by operation."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax

import jaxgauss as jg
from jaxgauss import linalg
from jaxgauss.engine import operations
from jaxgauss.engine.operations import anywhere, argmax, loop, put, repair, take
from jaxgauss.engine.primitive import run
from jaxgauss.linalg import Triangle, outer, product


def definite(a):
    return outer(jnp.clip(a, -1, 1)) + len(a) * linalg.identity(a)


def halved_until_small(a):
    def halve(a):
        return jnp.where(abs(a).max() > 0.3, a / 2, a)

    return lax.while_loop(lambda a: anywhere(abs(a).max() > 0.3), halve, jnp.clip(a, -9, 9))


STEPS = {
    "arithmetic": lambda a, b: (a * b - a) / (1 + b**2) + jnp.square(b) * (1 + a**2) ** -1,
    "roots": lambda a, b: jnp.sqrt(abs(a) + 1) - lax.rsqrt(abs(b) + 1) * jnp.sign(-a),
    "logarithms": lambda a, b: jnp.log(1 + a**2) + jnp.exp(-abs(b)),
    "extremes": lambda a, b: jnp.maximum(a, b.min(0)[None]) + jnp.minimum(a.max(1)[:, None], b),
    "logic": lambda a, b: jnp.where((a > 0) & ~(b <= 0) | (a == b) | ~jnp.isfinite(a), a, b),
    "quantifiers": lambda a, b: jnp.where((a >= 1).any(0)[None] != (b < 1).all(1)[:, None], a, b),
    "counts": lambda a, b: a + ((b > 0).sum(0, jnp.int32) // 2 % 3).astype(a.dtype)[None],
    "sums": lambda a, b: a - (a * b).mean(0)[None] + b.mean() + jnp.clip(b, -1, 1).prod(1)[:, None],
    "views": lambda a, b: a.T[::-1] + b.ravel()[::-1].reshape(b.shape).T + a[-1, 0],
    "pieces": lambda a, b: jnp.concatenate([a[::2], *jnp.split(b[1::2], [1])]) + jnp.tril(a),
    "stacks": lambda a, b: jnp.stack([a, b], 1).sum(1) + jnp.pad(b[1:, :-1], ((0, 1), (1, 0))),
    "cropping": lambda a, b: a + lax.pad(b, a[0, 0], [(-1, 2 - len(b), 1), (2, -2, 0)]),
    "tables": lambda a, b: take(a, np.arange(len(a)) * 7 % len(a)) * np.tri(len(a), dtype=a.dtype),
    "sorting": lambda a, b: take(a, operations.inverse_order(operations.ranks(b[0]))),
    "picking": lambda a, b: put(a, take(b.T, argmax(a[0])), jnp.int32(0)),
    "windows": lambda a, b: loop(3, lambda i, c: c + lax.dynamic_slice_in_dim(b, i, 1), a),
    "swaps": lambda a, b: loop(3, lambda _, c: (c[1].T, c[0] + 0.5 * c[1]), (a, b))[0],
    "while": lambda a, b: halved_until_small(a) + b,
    "repair": lambda a, b: repair(a[0, 0] > 1, lambda: repair(b > 0, lambda: b, -b.T), a),
    "products": lambda a, b: (
        product(Triangle(jnp.tril(a)).T, b) + product(a, Triangle(jnp.tril(b)))
    ),
    "solves": lambda a, b: linalg.solve_transposed(linalg.cholesky(definite(a)), b),
    "inverse": lambda a, b: outer(Triangle(linalg.inverse(linalg.cholesky(definite(a)))).T) + b,
    "rotations": lambda a, b: linalg.square_root(jnp.concatenate([definite(a), b], 1), 0 * a[0]),
}


def chain(a, b, *, names):
    return [STEPS[name](a, b) for name in names]


def nested(a, b, *, names):
    for name in names:
        a, b = jnp.clip(STEPS[name](a, b), -3, 3), a
    return [a]


def both_ways(kernel, operands, count, **options):
    def on(name):
        with jg.backend(name):
            return run(kernel, operands, [], [operands[0].shape[-2:]] * count, **options)

    return on("llvm"), on("xla")


@pytest.mark.parametrize("size", [3, 11])
def test_every_operation(rng, dtype, size):
    operands = list(rng.standard_normal((2, 37, size, size)).astype(dtype))
    results = both_ways(chain, operands, len(STEPS), names=tuple(STEPS))
    for name, found, wanted in zip(STEPS, *results, strict=True):
        limit = 200 * np.finfo(dtype).eps
        np.testing.assert_allclose(found, wanted, limit, limit, equal_nan=False, err_msg=name)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(i, marks=pytest.mark.exhaustive) for i in range(2, 40))]
)
def test_random_kernels(x64, seed):
    rng = np.random.default_rng(seed)
    size, batch = rng.integers(2, 14), rng.choice([1, 2, 9, 33])
    operands = [rng.standard_normal((n, size, size)) for n in (batch, rng.choice([1, batch]))]
    # Ties, which clipping makes, would let rounding decide the steps that compare.
    first, smooth = rng.choice(list(STEPS)), sorted({*STEPS} - {"sorting", "picking", "logic"})
    found, wanted = both_ways(nested, operands, 1, names=(first, *rng.choice(smooth, 4)))
    np.testing.assert_allclose(found, wanted, 1e-9, 1e-9, equal_nan=False)


def elementary(a):
    return [jnp.log(a), jnp.exp(a)]


def test_logarithm_and_exponential_are_right_to_two_units(rng, dtype):
    limits = np.finfo(dtype)
    reach = np.log(limits.max) - 2
    x = [np.exp(rng.uniform(-reach, reach, 400)), 1 + rng.normal(0, 0.1, 400)]
    x = np.concatenate([*x, rng.uniform(-reach, reach, 400)]).astype(dtype)
    special = np.array([0, -0.0, -1, np.inf, -np.inf, np.nan, 1, 1e4, -1e4], dtype)
    with jg.backend("llvm"):
        found = run(elementary, [np.r_[x, special][:, None, None]], [], [(1, 1)] * 2)
    for own, exact, plain, valid in zip(
        found, (mpmath.log, mpmath.exp), (np.log, np.exp), (x > 0, abs(x) < reach), strict=True
    ):
        own = np.asarray(own).ravel()
        with mpmath.workdps(40):
            pairs = zip(own[: len(x)][valid].tolist(), x[valid].tolist(), strict=True)
            assert max(abs(value / exact(a) - 1) for value, a in pairs) < 2 * limits.eps
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(own[len(x) :], plain(special), 2 * limits.eps)


def sines(a):
    return [jnp.sin(a)]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="XLA is the default elsewhere")
def test_an_unknown_operation_is_an_error_and_not_a_change_of_backend():
    with jg.backend("auto"), pytest.raises(NotImplementedError, match="no operation sin"):
        run(sines, [jnp.ones((9, 2, 2))], [], [(2, 2)])
