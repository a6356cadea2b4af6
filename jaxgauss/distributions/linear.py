"""Linear observations of a Gaussian state, under Gaussian noise."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgauss import checks
from jaxgauss.checks import frames, narrowing
from jaxgauss.checks.points import read
from jaxgauss.covariances import Full, check_dense
from jaxgauss.covariances.diagonal import Independent
from jaxgauss.distributions import arguments, batch, rounding
from jaxgauss.distributions.gaussian import Gaussian
from jaxgauss.engine import thresholds
from jaxgauss.kernels.densities import density, maps
from jaxgauss.kernels.updates import regression, update
from jaxgauss.linalg import matmul


class Posterior(NamedTuple):
    """The state given the observation, and ln p(z), the log-density of that observation."""

    gaussian: Gaussian
    """With a full covariance."""
    log_evidence: Array
    """One for each z."""


@partial(jax.tree_util.register_dataclass, data_fields=["matrix", "noise"], meta_fields=[])
@dataclass(frozen=True, eq=False)
class LinearGaussian:
    """z = matrix · y + noise, with `matrix` (..., q, p). The mean of `noise` is the offset b.

    The matrix, the noise, the prior and z all broadcast. Noise and prior may be singular.
    """

    matrix: Any
    """(..., q, p)."""
    noise: Gaussian
    """In q dimensions. Its `columns` name the entries of z."""
    _columns: frames.Columns = field(default=None, init=False, repr=False)
    """Those of a matrix that came as a data frame."""
    _rows: frames.Columns = field(default=None, init=False, repr=False)
    """The names in its index."""

    def __post_init__(self) -> None:
        # The caller may overwrite their array or list later, so this keeps a copy.
        if isinstance(self.matrix, Array):
            return
        matrix = self.matrix
        if frames.wrapped(matrix) is not None:
            object.__setattr__(self, "_columns", frames.columns(matrix))
            object.__setattr__(self, "_rows", frames.rows(matrix))
            matrix = checks.as_array("matrix", matrix)
        if isinstance(matrix, np.ndarray | list):
            matrix = jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, matrix)
        object.__setattr__(self, "matrix", matrix)

    def predict(self, prior: Gaussian) -> Gaussian:
        """The Gaussian of z when y follows `prior` (1-42). O(q p (q + p))."""
        matrix = self._checked(prior)
        check_dense(self.noise.dim)
        z = _predict(prior, matrix, self.noise)
        return _named(rounding.checked_result("the mean", z, prior, self.noise), self.noise.columns)

    def joint(self, prior: Gaussian) -> Gaussian:
        """The Gaussian of (y, z), with the p coordinates of y first (1-46 to 1-48)."""
        matrix = self._checked(prior)
        check_dense(prior.dim + self.noise.dim)
        both = _joint(prior, matrix, self.noise)
        columns = prior.columns and self.noise.columns and prior.columns + self.noise.columns
        return _named(rounding.checked_result("the mean", both, prior, self.noise), columns)

    def reverse(self, prior: Gaussian) -> "LinearGaussian":
        """How y depends on z when it follows `prior`: `posterior` for every z at once (1-49, 1-50).

        Its matrix (..., p, q) is the gain, and its noise has the posterior covariance.
        """
        matrix, noise = _reverse(prior, self._checked(prior), self.noise)
        noise = rounding.checked_result("the mean", noise, prior, self.noise)
        return LinearGaussian(matrix, _named(noise, prior.columns))

    def posterior(self, prior: Gaussian, z: Any, *, observed: Any = None) -> Posterior:
        """The Gaussian of y given `z` (..., q) (1-49, 1-50), and the log-density of z.

        O(q p (q + p)), or O(q p²) under diagonal or isotropic noise. The covariance is computed
        once for all the z that share it. Where z has no density, as when exact observations repeat
        each other, the evidence is NaN.

        `observed` is a boolean mask like `z`. The other entries are ignored, whatever they hold.
        """
        matrix = self._checked(prior)
        outputs = self.noise.columns or self._rows
        if observed is not None:
            return self._partly_seen(prior, matrix, z, observed)
        exact, z = read("z", z, outputs, prior.dtype, self.noise.dtype, matrix.dtype)
        z = arguments.refusing_overflow("z", exact, z)
        z = checks.as_vector("z", z, self.noise.dim, "; give one value for each row of the matrix")
        checks.batch_shape(
            prior=prior.batch_shape,
            matrix=matrix.shape[:-2],
            noise=self.noise.batch_shape,
            z=z.shape[:-1],
        )
        result = _posterior(prior, matrix, self.noise, z)
        state, evidence = result = self._judged_by_matrix(prior, matrix, result)
        if narrowing.is_wider(exact, z.dtype):
            state, evidence = self._judged(prior, matrix, exact.reshape(z.shape), z, result)
        state = rounding.checked_result("the mean", state, prior, self.noise)
        return Posterior(_named(state, prior.columns), evidence)

    def _partly_seen(self, prior: Gaussian, matrix: Array, given: Any, observed: Any) -> Posterior:
        """Each missing entry becomes a reading of zero, from unit noise that ignores the state."""
        names = self.noise.columns or self._rows
        exact, z = read("z", given, names, prior.dtype, self.noise.dtype, matrix.dtype)
        z = checks.as_vector("z", z, self.noise.dim, "; give one value for each row of the matrix")
        like = frames.columns(given, names, point=True)
        seen = checks.as_mask(observed, z, replace(self.noise, columns=names), like, name="z")
        assert seen is not None
        checks.batch_shape(
            prior=prior.batch_shape, matrix=matrix.shape[:-2], observed=seen.shape[:-1]
        )
        rows, noise = _masked(matrix, self.noise, seen)
        if not checks.is_traced(seen, exact) and narrowing.is_wider(exact, z.dtype):
            z = np.where(checks.fetched(seen), checks.fetched(exact), 0)
            # Under jax_enable_x64 it came as a list, and must not widen the result.
            z = z.astype(matrix.dtype) if jax.enable_x64.value else z
        else:
            z = _seen_entries(z, seen)
        state, evidence = LinearGaussian(rows, self.noise._passed_on(noise)).posterior(prior, z)
        return self._judged_by_matrix(
            prior, matrix, Posterior(state, _without_unseen(evidence, seen))
        )

    def _judged(
        self, prior: Gaussian, matrix: Array, exact: Any, z: Array, result: Posterior
    ) -> Posterior:
        """`result`, unless rounding `exact` to `z` was not small against the noise.

        Whitened by the noise, the error's square is the sum of what it is to the evidence and what
        it is to the state.
        """
        noise, state = self.noise, result.gaussian
        if checks.is_traced(result):
            if not (error := narrowing.lost(exact, z.dtype)).any():
                return result
            residual = z - _expected(state, matrix, noise)
            faults = rounding.too_coarse(noise.structure, rounding.beyond_outlier(error, residual))
            evidence = jnp.where(jnp.broadcast_to(faults, state.batch_shape), jnp.nan, result[1])
            return Posterior(rounding.failed_where(faults, state), evidence)
        if rounding.is_harmless(z, noise._least_pivot):
            return result
        if rounding.is_suspect(noise.structure, z):
            mean = _expected(state, matrix, noise)
            structure = batch.deepen(noise.structure, mean.ndim - noise.mean.ndim)
            rounding.checked_points("z", Gaussian(mean, structure), exact, strict=False)
        # An exact observation has only the prior's spread to be compared with. More of them than
        # the state has coordinates repeat each other, and have no density.
        if noise.dim <= 2 * prior.dim and noise._least_pivot == 0:
            arguments.incomplete(_predict(prior, matrix, noise), exact, "z")
        return result

    def _in_order(self, matrix: Any, prior: Gaussian) -> Any:
        if order := frames.order("matrix", self._columns, prior.columns):
            matrix = matrix[..., order]
        if order := frames.order("the matrix's index", self._rows, self.noise.columns):
            matrix = matrix[..., order, :]
        return matrix

    def _judged_by_matrix(self, prior: Gaussian, matrix: Array, result: Posterior) -> Posterior:
        """`result`, unless rounding the matrix moved z's mean by much against the noise."""
        exact, (state, evidence) = checks.as_array("matrix", self.matrix), result
        if not narrowing.is_wider(exact, matrix.dtype):
            return result
        if not (lost := self._in_order(narrowing.lost(exact, matrix.dtype), prior)).any():
            return result
        if checks.is_traced(result):
            faults = rounding.too_coarse(self.noise.structure, _image(state, lost))
            evidence = jnp.where(jnp.broadcast_to(faults, state.batch_shape), jnp.nan, evidence)
            return Posterior(rounding.failed_where(faults, state), evidence)
        error = np.einsum("...qp,...p->...q", lost, checks.fetched(state.mean))
        rounding.check_errors("matrix", self.noise, error)
        return result

    def _checked(self, prior: Gaussian) -> Array:
        matrix = self._matrix_for(prior)
        checks.batch_shape(
            prior=prior.batch_shape, matrix=matrix.shape[:-2], noise=self.noise.batch_shape
        )
        return matrix

    def _matrix_for(self, prior: Gaussian) -> Array:
        for name, value in {"noise": self.noise, "prior": prior}.items():
            if not isinstance(value, Gaussian):
                raise TypeError(
                    f"{name} must be a Gaussian, but is a {type(value).__name__};"
                    " build one with Gaussian.from_cov or Gaussian.diagonal"
                )
        (matrix,) = checks.as_floats(prior.dtype, self.noise.dtype, matrix=self.matrix)
        matrix = self._in_order(matrix, prior)
        if checks.map_rows("matrix", matrix, prior.dim) != self.noise.dim:
            raise ValueError(
                f"noise must have one coordinate for each row of the matrix, but has"
                f" {self.noise.dim}, and matrix has shape {matrix.shape}"
            )
        return matrix


def _named(gaussian: Gaussian, columns: frames.Columns) -> Gaussian:
    return replace(gaussian, columns=columns) if columns else gaussian


@batch.program(None, 2)
def _image(state: Gaussian, matrix: Array) -> Array:
    return maps.times(matrix, state.mean)


@batch.program(None, 2, None)
def _expected(state: Gaussian, matrix: Array, noise: Gaussian) -> Array:
    return maps.affine(matrix, state.mean, noise.mean)


@batch.program(None, 2, None)
def _predict(prior: Gaussian, matrix: Array, noise: Gaussian) -> Gaussian:
    mean = maps.affine(matrix, prior.mean, noise.mean)
    if isinstance(prior.structure, Full) or prior.dim <= noise.dim:
        lower = prior.structure.root()
    else:
        lower, matrix = prior.structure.image(matrix), jnp.eye(noise.dim, dtype=matrix.dtype)
    return Gaussian(mean, Full(update.predict(matrix, lower, noise.structure.root())))


@batch.program(None, 2, None)
def _joint(prior: Gaussian, matrix: Array, noise: Gaussian) -> Gaussian:
    lower, own = prior.structure.factor(), noise.structure.factor()
    shared = np.broadcast_shapes(lower.shape[:-2], matrix.shape[:-2], own.shape[:-2])
    # [[L, 0], [A L, N]] is triangular as it stands.
    top = jnp.pad(lower, [(0, 0)] * (lower.ndim - 1) + [(0, noise.dim)])
    bottom = jnp.concatenate([batch.broadcast(a, shared) for a in (matmul(matrix, lower), own)], -1)
    mean = maps.affine(matrix, prior.mean, noise.mean)
    return Gaussian(
        jnp.concatenate([batch.broadcast(prior.mean, mean.shape[:-1]), mean], -1),
        Full(jnp.concatenate([batch.broadcast(top, shared), bottom], -2)),
    )


@batch.program(None, 2, None)
def _reverse(prior: Gaussian, matrix: Array, noise: Gaussian) -> tuple[Array, Gaussian]:
    roots = prior.structure.root(), noise.structure.root()
    gain, lower, offset = update.reverse(matrix, *roots, prior.mean, noise.mean)
    return gain, Gaussian(offset, Full(lower))


@batch.program(2, None, 1)
def _masked(matrix: Array, noise: Gaussian, seen: Array) -> tuple[Array, Gaussian]:
    masked = Gaussian(jnp.where(seen == 0, 0, noise.mean), noise.structure.masked(seen))
    return jnp.where(seen[..., None] == 0, 0, matrix), masked


@batch.program(1, 1)
def _seen_entries(z: Array, seen: Array) -> Array:
    return jnp.where(seen == 0, 0, z)


@batch.program(0, 1)
def _without_unseen(evidence: Array, seen: Array) -> Array:
    return evidence + density.HALF_LOG_TWO_PI * (1 - seen).sum(-1)


@batch.program(None, 2, None, 1)
def _posterior(prior: Gaussian, matrix: Array, noise: Gaussian, z: Array) -> Posterior:
    # Up to this many observations, making the noise dense costs less than the regression.
    many = max(2 * thresholds.INFORMATION_COUNT, 2 * prior.dim)
    if isinstance(noise.structure, Independent) and noise.dim > many:
        deviation = noise.structure.deviation()
        result = regression.posterior(
            matrix, prior.structure.factor(), deviation, prior.mean, z - noise.mean
        )
    else:
        lower, own = prior.structure.root(), noise.structure.root()
        result = update.posterior(matrix, lower, own, prior.mean, z, noise.mean)
    lower, mean, evidence = result
    return Posterior(Gaussian(mean, Full(lower)), evidence)
