"""scikit-learn's interface to a Gaussian mixture."""

import warnings
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxgauss import checks
from jaxgauss.distributions.mixture import Mixture
from jaxgauss.estimators.options import mixture_parameters
from jaxgauss.sklearn import layout, start
from jaxgauss.sklearn.run import Rule, Run, Table, climb
from jaxgauss.status import FitWarning

_SHARE = 1e-6
"""Of a variance: what stands in for `reg_covar` where the default needs one."""


class GaussianMixture(DensityMixin, BaseEstimator):
    """A replacement for `sklearn.mixture.GaussianMixture` that also takes `sample_weight`.

    Float32 input is computed in float32 and all other input in float64, whatever JAX's setting.

    Args:
        n_components: The number of components, k.
        covariance_type: "full", "tied", "diag" or "spherical".
        tol: EM stops once the mean log-likelihood changes by less than this.
        reg_covar: A number is added to every variance at each step, as in scikit-learn. With None
            the fit does not depend on the columns' units: it starts on standardised columns and
            adds nothing, unless every start collapses. It then adds a millionth of each column's
            variance within the components.
        max_iter: The most steps from each start.
        n_init: How many starts to run. The likeliest result is kept.
        init_params: "kmeans", "k-means++", "random" or "random_from_data".
        weights_init: Starting weights (k,), in place of those that `init_params` gives.
        means_init: Starting means (k, p).
        precisions_init: Starting precisions, shaped like `precisions_`.
        random_state: A seed or a `RandomState`, for the starts and for `sample`.
        warm_start: Continue from the last fit, with one start.
        verbose: 1 prints the starts and steps, and 2 also their log-likelihoods.
        verbose_interval: The number of steps between printed lines.

    Attributes:
        weights_: Of shape (k,).
        means_: Of shape (k, p).
        covariances_: (k, p, p), (p, p), (k, p) or (k,), in the order of `covariance_type` above.
        precisions_: Their inverses.
        precisions_cholesky_: Upper triangles U with precision = U Uᵀ, or the precisions' roots.
        reg_covar_: What was added to the variance of each column, (p,).
        converged_: Whether the run that was kept reached `tol`.
        n_iter_: Its number of steps.
        lower_bounds_: Its mean log-likelihood before each step.
        lower_bound_: The last of those.
        n_features_in_: The number of columns, p.
        feature_names_in_: Their names, after a fit to a data frame.
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = 1e-3,
        reg_covar: float | None = None,
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit to the rows of `X` (n, p), each counted `sample_weight` times. `y` is ignored."""
        self._check_options()
        kind, warm = self.covariance_type, self.warm_start and hasattr(self, "converged_")
        x = self._rows(X, reset=not warm, ensure_min_samples=2)
        weights = _row_weights(sample_weight, len(x))
        if (rows := np.count_nonzero(weights)) < self.n_components:
            raise ValueError(
                f"n_components is {self.n_components}, but X has only {rows} rows with weight"
            )
        # JAX keeps this setting for each thread, and float32 arrays stay float32 under it.
        with jax.enable_x64():
            table = Table.from_rows(kind, x, weights)
            run, self.reg_covar_ = self._best_run(table, warm)
            parts = run.model.components
            self.weights_ = np.array(run.model.weights)
            self.means_ = np.asarray(parts.mean) + table.centre
            spreads = layout.spreads(kind, parts)
        self.covariances_, self.precisions_, self.precisions_cholesky_ = spreads
        self.converged_, self.n_iter_ = run.converged, len(run.bounds)
        self.lower_bound_, self.lower_bounds_ = run.bound, run.bounds
        if self.max_iter and not run.converged:
            message = f"EM did not converge in {self.max_iter} steps; raise max_iter or tol"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        if run.collapsed and self.reg_covar == 0:
            message = "a component collapsed; raise reg_covar, or leave it at None"
            warnings.warn(message, FitWarning, stacklevel=2)
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        """`fit`, then `predict` on the same rows."""
        return self.fit(X, y, sample_weight).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest component of each row, (n,)."""
        return self.predict_proba(X).argmax(1)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability (n, k) that each component gave each row."""
        return self._at_rows(Mixture.responsibilities, X)

    def score_samples(self, X: Any) -> np.ndarray:
        """The log-density of each row, (n,)."""
        return self._at_rows(Mixture.log_prob, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The mean log-density of the rows. `y` is ignored."""
        likelihood, count = self._likelihood(X, sample_weight)
        return likelihood / count

    def bic(self, X: Any, sample_weight: Any = None) -> float:
        """The Bayesian information criterion on `X`. Lower is better."""
        likelihood, count = self._likelihood(X, sample_weight)
        return float(self._n_parameters() * np.log(count) - 2 * likelihood)

    def aic(self, X: Any, sample_weight: Any = None) -> float:
        """Akaike's information criterion on `X`. Lower is better."""
        likelihood, _ = self._likelihood(X, sample_weight)
        return 2 * self._n_parameters() - 2 * likelihood

    def _n_parameters(self) -> int:
        return mixture_parameters(layout.STRUCTURES[self.covariance_type], *self.means_.shape)

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Rows (n_samples, p) and the component of each, in the order of the components."""
        check_is_fitted(self)
        count, rng = len(self.means_), check_random_state(self.random_state)
        odds = np.asarray(self.weights_, np.float64)
        sizes = rng.multinomial(checks.whole_number("n_samples", n_samples, 1), odds / odds.sum())
        labels = np.repeat(np.arange(count), sizes)
        white = rng.standard_normal((n_samples, self.means_.shape[1]))
        roots = layout.roots(self.covariance_type, self.precisions_cholesky_)
        roots = [roots] * count if self.covariance_type == "tied" else roots
        blocks = zip(np.split(white, sizes.cumsum()[:-1]), roots, strict=True)
        noise = [block @ root.T if root.ndim == 2 else block * root for block, root in blocks]
        return self.means_[labels] + np.concatenate(noise), labels

    def to_mixture(self) -> Mixture:
        """The fitted `Mixture`, to condition, impute or plot. Float64 needs `jax_enable_x64`."""
        check_is_fitted(self)
        return layout.mixture(
            self.covariance_type, self.weights_, self.means_, self.precisions_cholesky_
        )

    def _check_options(self) -> None:
        checks.option("covariance_type", self.covariance_type, list(layout.STRUCTURES))
        checks.option("init_params", self.init_params, start.METHODS)
        least = {"n_components": 1, "max_iter": 0, "n_init": 1, "verbose": 0, "verbose_interval": 1}
        for name, value in least.items():
            check_scalar(getattr(self, name), name, Integral, min_val=value)
        check_scalar(self.warm_start, "warm_start", (bool, np.bool_))
        for name in ["tol"] if self.reg_covar is None else ["tol", "reg_covar"]:
            if not 0 <= check_scalar(getattr(self, name), name, Real) < np.inf:
                raise ValueError(f"{name} must be finite and at least 0, not {getattr(self, name)}")

    def _rows(self, X: Any, **options: Any) -> Any:
        return validate_data(self, X, dtype=[np.float64, np.float32], **options)

    def _starts(self, table: Table, warm: bool) -> list[Mixture]:
        kind, count, size = self.covariance_type, self.n_components, table.x.shape[1]
        if not warm:
            given = self.weights_init, self.means_init, self.precisions_init
            given = start.given(kind, count, size, *given)
            rng = check_random_state(self.random_state)
            return [
                start.drawn(kind, table, count, self.init_params, rng, self.reg_covar, given)
                for _ in range(self.n_init)
            ]
        upper = self.precisions_cholesky_
        if (len(self.means_), upper.shape) != (count, layout.shape(kind, count, size)):
            raise ValueError(
                "warm_start needs the n_components and covariance_type of the last fit"
            )
        return [layout.mixture(kind, self.weights_, self.means_ - table.centre, upper)]

    def _best_run(self, table: Table, warm: bool) -> tuple[Run, np.ndarray]:
        """The run to keep, and the variances that it added."""
        starts = jax.tree.map(lambda leaf: leaf.astype(table.x.dtype), self._starts(table, warm))
        rule = Rule(self.max_iter, self.tol, self.lower_bound_ if warm else -np.inf, self._report)

        def best(added: np.ndarray, give_up: bool) -> Run:
            runs = []
            for number, model in enumerate(starts):
                self._say(f"Start {number}")
                run = climb(self.covariance_type, table, model, added, rule, give_up=give_up)
                ending = "converged" if run.converged else "did not converge"
                ending = "collapsed" if run.collapsed else ending
                self._say(f"Start {number} {ending}", f": mean log-likelihood {run.bound:.5f}")
                runs.append(run)
            return max(runs, key=lambda run: (not (give_up and run.collapsed), run.bound))

        if self.reg_covar is not None:
            added = np.full_like(table.variance, self.reg_covar)
            return best(added, give_up=False), added
        added = self.reg_covar_ if warm else np.zeros_like(table.variance)
        run = best(added, give_up=not added.any())
        if added.any() or not run.collapsed:
            return run, added
        # A share of the whole variance would swamp tight clusters that lie far apart, so that
        # serves only for a column which has none within the components.
        within = np.asarray(run.model.weights) @ np.asarray(run.model.components.variance)
        added = _SHARE * np.where(within > 1e-9 * table.variance, within, table.variance)
        return best(added, give_up=False), added

    def _say(self, line: str, detail: str = "") -> None:
        if self.verbose:
            print(line + detail if self.verbose > 1 else line)

    def _report(self, step: int, gain: float) -> None:
        if step % self.verbose_interval == 0:
            self._say(f"  Step {step}", f": gain {gain:.5f}")

    def _at_rows(self, method: Callable[[Mixture, Any], Any], X: Any) -> np.ndarray:
        check_is_fitted(self)
        x = self._rows(X, reset=False)
        with jax.enable_x64():
            return np.asarray(method(self.to_mixture(), layout.padded(x)))[: len(x)].copy()

    def _likelihood(self, X: Any, sample_weight: Any) -> tuple[float, float]:
        """The rows' total log-density and total weight."""
        scores = self.score_samples(X)
        weights = _row_weights(sample_weight, len(scores))
        return float(weights @ np.where(weights > 0, scores, 0)), float(weights.sum())


def _row_weights(sample_weight: Any, rows: int) -> np.ndarray:
    weights = checks.as_array("sample_weight", 1 if sample_weight is None else sample_weight)
    if weights.shape not in [(), (rows,)]:
        raise ValueError(f"sample_weight must have shape ({rows},), but has shape {weights.shape}")
    weights = np.full(rows, weights, np.float64)
    valid = ((weights >= 0) & (weights < np.inf)).all()
    causes = {"is negative or not finite": ~valid, "is zero in every row": ~weights.any()}
    checks.refuse("sample_weight", causes)
    return weights
