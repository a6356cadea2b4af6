"""scikit-learn's interface to a Gaussian mixture."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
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
from jaxgauss.sklearn import default, layout, start
from jaxgauss.sklearn.run import Rule, Run, climb
from jaxgauss.sklearn.table import Table
from jaxgauss.status import FitWarning


class GaussianMixture(DensityMixin, BaseEstimator):
    """A replacement for `sklearn.mixture.GaussianMixture` that also takes `sample_weight`.

    The fit is computed in float64, whatever JAX's setting. Float32 input gives float32 attributes,
    unless float32 cannot hold them.

    Args:
        n_components: The number of components, k.
        covariance_type: "full", "tied", "diag" or "spherical".
        tol: EM stops once the mean log-likelihood changes by less than this.
        reg_covar: A number is added to every variance at each step, as in scikit-learn. With None
            there are two fits: scikit-learn's default one, and one that starts on standardised
            columns and swamps none in small units. The second is kept if it is as good, both on
            the training rows and on each row when that is left out.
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
        # JAX keeps this setting for each thread.
        with jax.enable_x64(), warnings.catch_warnings():
            table = Table.from_rows(kind, x, weights)
            if self.reg_covar is None and default.blinds_k_means(table):
                # The warning would be about a start that is then replaced.
                warnings.filterwarnings("ignore", "Number of distinct clusters")
            run = self._kept_run(table, warm)
        self.weights_, self.means_, *covariances = layout.attributes(kind, run.model, x.dtype)
        self.reg_covar_ = run.added
        self.covariances_, self.precisions_, self.precisions_cholesky_ = covariances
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
        """The fitted `Mixture`, to condition, impute or plot, with `feature_names_in_` as columns.

        It is in float32 unless `jax_enable_x64` is on, and refused if float32 cannot hold it.
        """
        check_is_fitted(self)
        fitted = self.weights_, self.means_, self.precisions_cholesky_
        names = getattr(self, "feature_names_in_", None)
        return layout.mixture(self.covariance_type, *fitted).with_columns(names)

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

    def _fixed(self, size: int, warm: bool) -> list[Any]:
        """The starting weights, means and roots, with None for those that are to be drawn."""
        kind, count = self.covariance_type, self.n_components
        if not warm:
            given = self.weights_init, self.means_init, self.precisions_init
            return start.given(kind, count, size, *given)
        last = self.weights_, self.means_, self.precisions_cholesky_
        weights, means, upper = (np.asarray(a, np.float64) for a in last)
        if (len(means), upper.shape) != (count, layout.shape(kind, count, size)):
            raise ValueError(
                "warm_start needs the n_components and covariance_type of the last fit"
            )
        return [weights, means, layout.stacked(kind, layout.roots(kind, upper), size)]

    def _kept_run(self, table: Table, warm: bool) -> Run:
        size, rng = table.x.shape[1], check_random_state(self.random_state)
        rule = Rule(self.max_iter, self.tol, self.lower_bound_ if warm else -np.inf, self._report)
        best = partial(self._best_run, table, self._fixed(size, warm), 1 if warm else self.n_init)
        if self.reg_covar is not None:
            added = np.full(size, self.reg_covar, float)
            return best(rule, rng, self.reg_covar, table.x, added, False)
        fit, alone = partial(best, rule, copy.deepcopy(rng), None), default.one_fit_may_do(table)
        quiet = rule if alone else rule._replace(report=lambda *_: None)
        theirs = best(
            quiet, rng, default.REG_COVAR, table.x, np.full(size, default.REG_COVAR), False
        )
        if alone and not default.is_swamped(theirs):
            return theirs
        self._say("Again, on standardised columns")
        ours = default.unit_free(table, self.reg_covar_ if warm else None, fit)
        return ours if ours and default.is_as_good(table, ours, theirs) else theirs

    def _best_run(
        self,
        table: Table,
        fixed: list[Any],
        starts: int,
        rule: Rule,
        rng: np.random.RandomState,
        reg_covar: float | None,
        points: np.ndarray,
        added: np.ndarray,
        give_up: bool,
    ) -> Run:
        """The likeliest run. With `give_up`, one that collapses is the last choice."""
        runs, count = [], self.n_components
        for number in range(starts):
            self._say(f"Start {number}")
            model = start.drawn(table, points, count, self.init_params, rng, reg_covar, fixed)
            run = climb(table, model, added, rule, give_up=give_up)
            ending = "converged" if run.converged else "did not converge"
            ending = "collapsed" if run.collapsed else ending
            self._say(f"Start {number} {ending}", f": mean log-likelihood {run.bound:.5f}")
            runs.append(run)
        return max(runs, key=lambda run: (not (give_up and run.collapsed), run.bound))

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
