"""Several CPU devices, in a process of their own because the count is fixed at start-up."""

import math
import os
import re
import subprocess
import sys
from functools import cache

import jax
import numpy as np
import operations
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgauss as jg

KINDS = ["auto", "explicit", "manual"]
INSIDE = os.environ.get("JAX_NUM_CPU_DEVICES") == "4"
sharded = pytest.mark.skipif(not INSIDE, reason="test_on_four_devices runs it")
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.mark.skipif(INSIDE, reason="this is that process")
def test_on_four_devices():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "exhaustive", __file__]
    assert subprocess.run(command, env=environment, check=False).returncode == 0


def mesh_of(kind, shape=(2,), names=("d",)):
    types = (AxisType.Auto if kind == "auto" else AxisType.Explicit,) * len(shape)
    return jax.make_mesh(shape, names, types, devices=jax.devices()[: math.prod(shape)])


def exchanged(compiled):
    """The most numbers in one array of any collective."""
    results = re.findall(r"= (.*) (?:all-\w+|collective-\w+|reduce-scatter)", compiled.as_text())
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(results))
    return max((math.prod(map(int, filter(None, s.split(",")))) for s in shapes), default=0)


def run(kind, job, arrays, spec, result_spec, mesh=None):
    """The result and the compiled program."""
    mesh = mesh or mesh_of(kind)
    arrays = jax.device_put(arrays, NamedSharding(mesh, spec))
    if kind == "manual":
        job = jax.shard_map(job, mesh=mesh, in_specs=spec, out_specs=result_spec)
    compiled = jax.jit(job).lower(arrays).compile()
    return compiled(arrays), compiled


def assert_same(actual, expected, tolerance=2e-4):
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def clusters(shape):
    rng = np.random.default_rng(0)
    x = rng.standard_normal(shape) + 6 * rng.integers(0, 2, (*shape[:-1], 1))
    return x.astype(np.float32)


def mixture_job(x):
    fit = jg.fit_mixture(jax.random.key(0), x, 2, restarts=2)
    mixture, given = fit.model, fit.model.condition([1], x[:, 0, 1:])
    # Restarts that find one fit differ in the order of its components.
    return mixture.cov, mixture.score_samples(x), given.mean, fit.log_likelihood


BY_DATASETS = {
    **{
        name: lambda arrays, name=name: operations.ours(name, "full", arrays)
        for name in ["logpdf", "score_samples", "condition", "posterior", "fit"]
    },
    "low_rank": lambda arrays: operations.ours("condition", "low_rank", arrays),
    "mixture": lambda arrays: mixture_job(arrays["clusters"]),
}


@cache
def datasets():
    arrays = operations.problem(np.random.default_rng(0), (6,), 3, dtype=np.float32)
    return arrays | {"clusters": clusters((6, 60, 2))}


@sharded
@every_kind
@pytest.mark.parametrize("name", BY_DATASETS)
def test_datasets_stay_on_their_devices(kind, name):
    job = BY_DATASETS[name]
    result, compiled = run(kind, job, datasets(), P("d"), P("d"))
    assert_same(result, job(datasets()))
    assert all(a.sharding.shard_shape(a.shape)[0] == 3 for a in jax.tree.leaves(result))
    assert exchanged(compiled) == 0


def by_rows(name, x, axis_name=None):
    if name == "mixture":
        fit = jg.fit_mixture(jax.random.key(0), x, 2, axis_name=axis_name)
        return fit.model.components.mean, fit.model.components.cov, fit.log_likelihood
    if name == "groups":
        fit = jg.fit_groups(x, (x[:, 0] > 3).astype(int), 2, axis_name=axis_name)
    elif name == "moments":
        fit = jg.Moments.from_data(x, axis_name=axis_name).fit(ddof=1)
    else:
        options = {"em": {"missing": "em"}, "shrunk": {"shrinkage": "ledoit_wolf"}}.get(name, {})
        x = jax.numpy.where(abs(x) < 0.1, np.nan, x) if name == "em" else x
        fit = jg.fit(x, axis_name=axis_name, **options)
    return fit.model.mean, fit.model.cov, fit.log_likelihood, fit.count


@sharded
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, name) for kind in KINDS for name in ["fit", "mixture"]),
        *zip([*KINDS, "manual"], ["groups", "em", "shrunk", "moments"], strict=True),
    ],
)
def test_rows_exchange_only_moments(kind, name):
    x, axis = clusters((2000, 2)), "d" if kind == "manual" else None
    result, compiled = run(kind, lambda x: by_rows(name, x, axis), x, P("d"), P())
    assert_same(result, by_rows(name, x))
    assert 0 < exchanged(compiled) <= 4 * 2**2


@sharded
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_direct_calls_on_datasets_and_rows_at_once(kind):
    x, mesh = clusters((2, 40, 2)), mesh_of(kind, (2, 2), ("d", "r"))
    x[1, :, 1] = x[1, :, 0]
    placed = jax.device_put(x, NamedSharding(mesh, P("d", "r")))
    with pytest.warns(jg.FitWarning, match="SINGULAR at batch position 1"):
        g = jg.fit(placed).model
    assert_same(g.cov, [np.stack([np.cov(part.T, ddof=0) for part in x])])
    scores = g.score_samples(placed)
    assert scores.sharding.shard_shape(scores.shape) == (1, 20)
    assert_same(g[1].mean, x[1].mean(0))
    assert g[:, None].mean.sharding.shard_shape((2, 1, 2)) == (1, 1, 2)


@sharded
@every_kind
def test_derivatives_and_vmap_over_sharded_rows(kind):
    x, mesh, axis = clusters((40, 2)), mesh_of(kind), "d" if kind == "manual" else None

    def loss(scale, x, axis=None):
        return jg.fit(x * scale, mean=[1, 2], axis_name=axis).model.entropy()

    def job(loss, x):
        slopes = jax.vmap(jax.grad(loss, (0, 1)), (0, None))(np.float32([1, 2]), x)
        return slopes, jax.hessian(loss)(np.float32(1), x)

    def mapped(scale, x):
        specs = {"mesh": mesh, "in_specs": (P(), P("d")), "out_specs": P()}
        return jax.shard_map(lambda *a: loss(*a, axis), **specs)(scale, x)

    expected = job(loss, x)
    with jax.set_mesh(mesh):
        actual = jax.jit(job, static_argnums=0)(mapped if axis else loss, jax.device_put(x, P("d")))
    assert_same(actual, expected)


@sharded
def test_the_gradient_of_a_mixture_over_sharded_rows():
    def loss(x, axis=None):
        fit = jg.fit_mixture(jax.random.key(0), x, 2, axis_name=axis)
        return fit.model.components.entropy().sum() + fit.log_likelihood / fit.count

    x, mesh = clusters((60, 2)), mesh_of("manual")
    expected = jax.grad(loss)(x)
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(lambda x: loss(x, "d"), in_specs=P("d"), out_specs=P())
        assert_same(jax.jit(jax.grad(mapped))(jax.device_put(x, P("d"))), expected)


@sharded
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_the_gradient_of_a_shared_covariance_is_added_up_in_place(kind):
    def job(x):
        return jax.grad(lambda cov: jg.logpdf(x, np.zeros(2), cov).sum())(np.eye(2))

    x, mesh = clusters((1000, 2)), mesh_of(kind)
    expected = job(x)
    with jax.set_mesh(mesh):
        result, compiled = run(kind, job, x, P("d"), P(), mesh)
    assert_same(result, expected)
    assert exchanged(compiled) == 4


@sharded
def test_kernels_run_on_shards_that_only_the_compiler_knows_of():
    x, sharding = clusters((4000, 12, 40)), NamedSharding(mesh_of("auto"), P("d"))
    job = jax.jit(lambda x: jg.logpdf(x[..., 0], x[..., 1], x @ x.mT), in_shardings=sharding)
    compiled = job.lower(x).compile()
    assert exchanged(compiled) == 0
    assert re.search(r"f32\[2000,1,1,1\].* custom-call\(", compiled.as_text())


def test_axis_name_also_joins_the_rows_of_a_vmap():
    x = clusters((3, 10, 2))
    cov = jax.vmap(lambda x: jg.fit(x, axis_name="part").model.cov, axis_name="part")(x)
    assert_same(cov[1], np.cov(x.reshape(-1, 2).T, ddof=0))
    with pytest.raises(ValueError, match="not an axis of an enclosing shard_map"):
        jg.fit(x, axis_name="part")


@sharded
@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("spec", [P("d"), P(None, "d")], ids=["datasets", "rows"])
def test_a_sharded_fit_is_exported(kind, spec):
    x = clusters((4, 20, 2))
    placed = jax.device_put(x, NamedSharding(mesh_of(kind), spec))
    exported = jax.export.export(jax.jit(lambda x: jg.fit(x).model.cov))(placed)
    assert_same(exported.call(placed), np.stack([np.cov(rows.T, ddof=0) for rows in x]))


@sharded
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_debug_nans_stops_a_sharded_call(kind):
    x = jax.device_put(np.ones((4, 2), np.float32), NamedSharding(mesh_of(kind), P("d")))
    with jax.debug_nans(True):
        assert_same(jg.logpdf(x, np.ones(2), np.eye(2)), -np.log(2 * np.pi))
        with pytest.raises(FloatingPointError, match="nan"):
            jg.logpdf(x, np.ones(2), np.ones((2, 2)))


@sharded
@every_kind
def test_series_stay_on_their_devices(kind):
    link = jg.LinearGaussian(np.eye(2) / 2, jg.Gaussian.isotropic([0, 0], 1))
    model, z = jg.StateSpace(link.noise, link, link), clusters((6, 40, 2))

    def job(z):
        (states, likelihood), learnt = model.smooth(z), jg.fit_state_space(z, model, max_iter=3)
        windows = jg.fit_rolling(z, 9), jg.fit_decaying(z, 5)
        return states.cov, likelihood, learnt.log_likelihood, *(own.model.cov for own in windows)

    found, compiled = run(kind, job, z, P("d"), P("d"))
    assert_same(found, jax.jit(job)(z))
    assert exchanged(compiled) == 0
