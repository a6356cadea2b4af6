"""State-space models as plain arrays, and the textbook filter and smoother for them."""

import mpmath
import numpy as np
import oracle

import jaxgauss as jg


def random_model(rng, size, seen, batch=(), times=None):
    own = batch if times is None else (*batch, times)
    turn = np.linalg.qr(rng.standard_normal((*own, size, size))).Q
    return {
        "mean": rng.standard_normal((*batch, size)),
        "cov": oracle.covariances(rng, batch, size),
        "transition": 0.9 * turn,
        "drift": rng.standard_normal((*own, size)),
        "motion": oracle.covariances(rng, own, size),
        "sensor": rng.standard_normal((*own, seen, size)),
        "offset": rng.standard_normal((*own, seen)),
        "noise": oracle.covariances(rng, own, seen),
    }


def plain(transition, motion, sensor, noise, cov):
    arrays = {"transition": transition, "motion": motion, "sensor": sensor, "noise": noise}
    arrays = {name: np.atleast_2d(a).astype(float) for name, a in (arrays | {"cov": cov}).items()}
    seen, size = arrays["sensor"].shape
    return arrays | {"mean": np.zeros(size), "drift": np.zeros(size), "offset": np.zeros(seen)}


def ours(m, varying=()):
    return jg.StateSpace(
        jg.Gaussian.from_cov(m["mean"], m["cov"]),
        jg.LinearGaussian(m["transition"], jg.Gaussian.from_cov(m["drift"], m["motion"])),
        jg.LinearGaussian(m["sensor"], jg.Gaussian.from_cov(m["offset"], m["noise"])),
        varying=varying,
    )


def with_gaps(rng, shape, share=0.25):
    return np.where(rng.random(shape) < share, np.nan, 2 * rng.standard_normal(shape))


def statsmodels(m, z):
    """Its results for one series."""
    from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother

    size = len(m["mean"])
    smoother = KalmanSmoother(z.shape[1], size, tolerance=0)
    smoother.bind(np.ascontiguousarray(z, float))
    names = {"transition": "transition", "state_intercept": "drift", "state_cov": "motion"}
    names |= {"design": "sensor", "obs_intercept": "offset", "obs_cov": "noise"}
    for theirs, own in names.items():
        varies = m[own].ndim > (1 if theirs.endswith("intercept") else 2)
        smoother[theirs] = np.array(np.moveaxis(m[own], 0, -1) if varies else m[own], float)
    smoother["selection"] = np.eye(size)
    smoother.initialize_known(m["mean"].astype(float), m["cov"].astype(float))
    found = smoother.smooth()
    return {
        "filter": (found.filtered_state.T, found.filtered_state_cov.T, found.llf_obs.sum()),
        "smooth": (found.smoothed_state.T, found.smoothed_state_cov.T, found.llf_obs.sum()),
    }


def exact(m, z):
    """The same with 150 digits, for a model that does not vary and whole or absent rows."""
    with mpmath.workdps(150):
        m = {name: mpmath.matrix(np.asarray(a, float).tolist()) for name, a in m.items()}
        mean, cov, total, steps = m["mean"], m["cov"], 0, []
        for row in z:
            sensor, pull, weight = m["sensor"], 0 * m["offset"], 0 * m["noise"]
            if not np.isnan(row).any():
                spread = sensor * cov * sensor.T + m["noise"]
                residual = mpmath.matrix(row.tolist()) - sensor * mean - m["offset"]
                pull = (weight := spread**-1) * residual
                total -= (
                    (residual.T * pull)[0] + mpmath.log(mpmath.det(2 * mpmath.pi * spread))
                ) / 2
            keep = mpmath.eye(len(mean)) - cov * sensor.T * weight * sensor
            now = mean + cov * sensor.T * pull, keep * cov
            steps.append((mean, cov, now, pull, weight, m["transition"] * keep))
            mean = m["transition"] * now[0] + m["drift"]
            cov = m["transition"] * now[1] * m["transition"].T + m["motion"]
        r, n, smoothed = 0 * mean, 0 * cov, []
        for mean, cov, _, pull, weight, link in reversed(steps):
            r = sensor.T * pull + link.T * r
            n = sensor.T * weight * sensor + link.T * n * link
            smoothed.insert(0, (mean + cov * r, cov - cov * n * cov))

    def arrays(pairs):
        means, covs = (
            np.array([a.tolist() for a in own], float) for own in zip(*pairs, strict=True)
        )
        return means[..., 0], covs, float(total)

    return {"filter": arrays([step[2] for step in steps]), "smooth": arrays(smoothed)}


def errors(found, wanted):
    """In units of the standard deviations, time by time, and of the log-likelihood."""
    mean, cov, likelihood = wanted
    spread = np.sqrt(np.maximum(cov.diagonal(0, -2, -1), 0))
    spread = spread + 1e-2 * np.median(spread[spread > 1e-6])
    return (
        abs(found.states.mean - mean) / spread,
        abs(found.states.cov - cov) / spread[..., None] / spread[..., None, :],
        abs(found.log_likelihood - likelihood),
    )
