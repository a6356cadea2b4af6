"""Every operation beside its oracle, for the conformance and derivative suites."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle

import jaxgauss as jg

STRUCTURES = ["full", "diagonal", "isotropic"]


def problem(rng, batch, size, *, rows=None, seen=None, dtype=np.float64):
    rows, seen = rows or 3 * size + 6, seen or size // 2 + 1
    arrays = {
        "cov": oracle.covariances(rng, batch, size),
        "noise": oracle.covariances(rng, batch, seen),
        "mean": rng.standard_normal((*batch, size)),
        "x": rng.standard_normal((*batch, size)),
        "data": rng.standard_normal((*batch, rows, size)) + 2,
        "matrix": rng.standard_normal((*batch, seen, size)) / size**0.5,
        "offset": rng.standard_normal((*batch, seen)),
        "z": rng.standard_normal((*batch, seen)),
    }
    return {name: array.astype(dtype) for name, array in arrays.items()}


def build(structure, mean, cov):
    variance = cov.diagonal(0, -2, -1)
    if structure == "diagonal":
        return jg.Gaussian.diagonal(mean, variance)
    if structure == "low_rank":
        return jg.Gaussian.low_rank(mean, variance, cov[..., :2])
    if structure == "isotropic":
        return jg.Gaussian.isotropic(mean, variance.mean(-1))
    return jg.Gaussian.from_cov(mean, cov)


def every_other(size):
    """Interleaved, out of order and partly negative."""
    return [-1, *range(0, size - 2, 2)][::-1] if size > 2 else [-1]


class Ours:
    def __init__(self, structure, arrays):
        self.__dict__.update(arrays)
        self.structure, self.size = structure, arrays["mean"].shape[-1]

    @property
    def g(self):
        return build(self.structure, self.mean, self.cov)

    @property
    def sensor(self):
        return jg.LinearGaussian(self.matrix, build(self.structure, self.offset, self.noise))


class Dense:
    def __init__(self, structure, arrays):
        self.__dict__.update({name: np.asarray(a, np.float64) for name, a in arrays.items()})
        self.structure, self.size = structure, self.mean.shape[-1]
        self.cov, self.noise = (oracle.restrict(a, structure) for a in (self.cov, self.noise))
        self.model = self.mean, self.cov, self.matrix, self.offset, self.noise


def parts(g):
    return g.mean, g.cov


def _posterior(c):
    g, evidence = c.sensor.posterior(c.g, c.z)
    return *parts(g), evidence


def _joint(c):
    centre, spread = oracle.predict(*c.model)
    cross = c.matrix @ c.cov
    return np.concatenate([c.mean, centre], -1), np.block([[c.cov, cross.mT], [cross, spread]])


def _fit(c, **options):
    fit = jg.fit(c.data, covariance=c.structure, **options)
    return *parts(fit.model), fit.log_likelihood


def _dense_fit(c, **options):
    mean, cov = oracle.moments(c.data, **options)
    cov = oracle.restrict(cov, c.structure)
    return mean, cov, oracle.logpdf(c.data, mean[..., None, :], cov[..., None, :, :]).sum(-1)


def _axes(c):
    variances, axes = c.g.principal_axes()
    return variances, jnp.matmul(axes * variances[..., None, :], axes.mT, precision="highest")


def _sample(c):
    white = jax.random.normal(jax.random.key(0), (2, *c.mean.shape), c.dtype)
    return c.mean + oracle.times(np.linalg.cholesky(c.cov), np.asarray(white, np.float64))


def _given(c):
    return every_other(c.size), c.x[..., : len(every_other(c.size))]


def _seen(c):
    return np.broadcast_to(np.arange(c.size) % 2 == 0, c.x.shape)


def _kept(c):
    return c.x[..., ::2], c.mean[..., ::2], c.cov[..., ::2, ::2]


def _impute(c):
    sensor = np.eye(c.size)[::2]
    mean, cov, _ = oracle.posterior(c.mean, c.cov, sensor, 0, 0, c.x[..., ::2])
    return mean, np.where(abs(cov) < 1e-12, 0, cov)


OPERATIONS = {
    "logpdf": (
        lambda c: jg.logpdf(c.x, c.mean, c.cov),
        lambda c: oracle.logpdf(c.x, c.mean, c.cov),
    ),
    "from_precision": (
        lambda c: jg.Gaussian.from_precision(c.mean, c.cov).cov,
        lambda c: np.linalg.inv(c.cov),
    ),
    "from_cholesky": (
        lambda c: jg.Gaussian.from_cholesky(c.mean, -jnp.tril(c.cov)).cholesky,
        lambda c: np.tril(c.cov),
    ),
    "properties": (
        lambda c: (c.g.cov, c.g.cholesky, c.g.precision, c.g.variance, c.g.entropy()),
        lambda c: (
            c.cov,
            np.linalg.cholesky(c.cov),
            np.linalg.inv(c.cov),
            c.cov.diagonal(0, -2, -1),
            0.5 * np.linalg.slogdet(2 * np.pi * np.e * c.cov)[1],
        ),
    ),
    "log_prob": (
        lambda c: (c.g.log_prob(c.x), c.g.mahalanobis_squared(c.x), c.g.whiten(c.x)),
        lambda c: (
            oracle.logpdf(c.x, c.mean, c.cov),
            oracle.distance(c.x, c.mean, c.cov),
            oracle.solve(np.linalg.cholesky(c.cov), c.x - c.mean),
        ),
    ),
    "score_samples": (
        lambda c: c.g.score_samples(c.data),
        lambda c: oracle.logpdf(c.data, c.mean[..., None, :], c.cov[..., None, :, :]),
    ),
    "sample": (lambda c: c.g.sample(jax.random.key(0), 2), _sample),
    "principal_axes": (_axes, lambda c: (np.linalg.eigvalsh(c.cov)[..., ::-1], c.cov)),
    "affine": (
        lambda c: parts(c.g.affine(c.matrix, c.offset)),
        lambda c: oracle.predict(c.mean, c.cov, c.matrix, c.offset, 0),
    ),
    "marginal": (
        lambda c: parts(c.g.marginal(every_other(c.size))),
        lambda c: (
            c.mean[..., every_other(c.size)],
            oracle.block(c.cov, *[every_other(c.size)] * 2),
        ),
    ),
    "condition": (
        lambda c: parts(c.g.condition(*_given(c))),
        lambda c: oracle.condition(c.mean, c.cov, *_given(c)),
    ),
    "observed": (
        lambda c: c.g.log_prob(c.x, observed=_seen(c)),
        lambda c: oracle.logpdf(*_kept(c)),
    ),
    "on_support": (
        lambda c: c.g.log_prob(c.x, allow_singular=True),
        lambda c: oracle.logpdf(c.x, c.mean, c.cov),
    ),
    "impute": (lambda c: parts(c.g.impute(jnp.where(_seen(c), c.x, np.nan))), _impute),
    "predict": (lambda c: parts(c.sensor.predict(c.g)), lambda c: oracle.predict(*c.model)),
    "joint": (lambda c: parts(c.sensor.joint(c.g)), _joint),
    "posterior": (_posterior, lambda c: oracle.posterior(*c.model, c.z)),
    "fit": (_fit, _dense_fit),
    "fit_known_mean": (
        lambda c: _fit(c, mean=c.mean, ddof=1),
        lambda c: _dense_fit(c, mean=c.mean, ddof=1),
    ),
}
FULL_ONLY = ["logpdf", "from_precision", "from_cholesky"]


def ours(name, structure, arrays):
    return OPERATIONS[name][0](Ours(structure, arrays))


def expected(name, structure, arrays):
    case = Dense(structure, arrays)
    case.dtype = arrays["mean"].dtype
    return OPERATIONS[name][1](case)


def conform(name, structure, arrays, transform=lambda f: f, units=200):
    actual = transform(lambda arrays: ours(name, structure, arrays))(arrays)
    assert {leaf.dtype for leaf in jax.tree.leaves(actual)} == {arrays["mean"].dtype}
    oracle.assert_close(actual, expected(name, structure, arrays), units)
