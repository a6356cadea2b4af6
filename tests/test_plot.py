"""What the plots draw, read back from the axes."""

import jax
import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.text import Text
from numpy.testing import assert_allclose
from scipy import stats

import jaxgauss as jg
from jaxgauss import plot

matplotlib.use("agg")
MEAN, COV = np.array([1.0, -2, 0.5]), np.array([[2, 1, -0.9], [1, 2, 0.5], [-0.9, 0.5, 1.5]])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def g():
    return jg.Gaussian.from_cov(MEAN, COV)


def test_ellipses_hold_their_probability_of_the_marginal(g):
    ax = plot.ellipses(g, coordinates=(-1, 0), probability=[0.3, 0.9], ax=Figure().subplots())
    mean, cov = MEAN[[2, 0]], COV[np.ix_([2, 0], [2, 0])]
    circle = np.transpose([np.cos(np.arange(7)), np.sin(np.arange(7))])
    for patch, probability in zip(ax.patches, [0.3, 0.9], strict=True):
        gaps = patch.get_patch_transform().transform(circle) - mean
        assert_allclose(
            stats.chi2(2).cdf((gaps @ np.linalg.inv(cov) * gaps).sum(1)), probability, 1e-5
        )
    for line, variance in zip(ax.lines[:2], np.linalg.eigvalsh(cov)[::-1], strict=True):
        tip = line.get_xydata()[1] - mean
        assert_allclose(cov @ tip, variance * tip, 1e-4)
        assert_allclose(tip @ tip, variance * stats.chi2(2).ppf(0.9), 1e-5)
    assert not pyplot.get_fignums()


@pytest.mark.parametrize("unit", [(1, 1), (1e-6, 1e6)])
def test_contours_hold_their_probability(rng, unit):
    means, covs = np.array([[0, 0], [4, 4]]), np.array([COV[:2, :2], 1e-4 * np.eye(2)])
    parts = jg.Gaussian.from_cov(means * unit, covs * np.outer(unit, unit))
    ax = plot.contours(jg.Mixture.from_weights([3, 1], parts), probability=[0.1, 0.6, 0.9])
    draws = np.concatenate(list(map(rng.multivariate_normal, means, covs, [15_000, 5_000])))
    for path, probability in zip(ax.collections[-1].get_paths(), [0.9, 0.6, 0.1], strict=True):
        loops = Path(path.vertices / unit, path.codes)
        assert loops.contains_points(draws).mean() == pytest.approx(probability, abs=0.015)


def test_names_are_shown_literally(g, rng):
    columns = ["$a_b$", "cost ($) per $", r"$\unknown$"]
    frame = pd.DataFrame(rng.normal(size=(5, 3)), columns=columns)
    options = {"coordinates": [columns[1], 0], "names": [columns[2]]}
    for ax in plot.ellipses(g, frame, **options), plot.grid(g, frame, **options)[0]:
        ax.figure.draw_without_rendering()
        shown = [text for text in ax.figure.findobj(Text) if "$" in text.get_text()]
        assert sorted(text.get_text() for text in shown) == sorted(columns)
        assert not any(text.get_parse_math() for text in shown)
        assert_allclose(ax.collections[0].get_offsets(), frame[columns[1::-1]])


def test_a_frame_is_matched_to_the_columns_of_the_model(g, rng):
    named, frame = g.with_columns(["a", "b", "c"]), pd.DataFrame(rng.normal(size=(5, 3)))
    frame.columns = ["c", "a", "b"]
    ax = plot.ellipses(named, frame, coordinates=["c", 0], ax=Figure().subplots())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("c", "a")
    assert_allclose(ax.collections[0].get_offsets(), frame[["c", "a"]])
    assert_allclose(ax.patches[0].center, MEAN[[2, 0]])
    assert plot.ellipses(named, coordinates=["c", 0], ax=Figure().subplots()).get_xlabel() == "c"
    with pytest.raises(ValueError, match=r"lacks \['b'\]"):
        plot.ellipses(named, frame.rename(columns={"b": "d"}))


@pytest.mark.exhaustive
def test_singular_and_failed_members(rng):
    x = rng.normal(size=(2, 2, 30, 2))
    x[0, 1, 0], x[1, 0, :, 1], x[1, 1] = np.nan, x[1, 0, :, 0], 1
    with pytest.warns(jg.FitWarning):
        gaussians, mixtures = jg.fit(x).model, jg.fit_mixture(jax.random.key(0), x, 2).model
    for model in mixtures, gaussians:
        for draw in plot.ellipses, plot.contours:
            ax = draw(model, x, ax=Figure().subplots())
            ax.figure.draw_without_rendering()
            assert np.abs(ax.axis()).max() < 10
        axes = plot.grid(model, x, share=True)
        axes[0].figure.draw_without_rendering()
        assert [ax.get_title() for ax in axes if ax.texts] == ["0, 1"]
    assert [len(ax.patches) for ax in axes] == [2, 0, 2, 2]
    assert axes[2].patches[0].height == axes[3].patches[0].width == 0


def test_a_grid_of_groups(rng):
    x, groups = rng.normal(size=(40, 2)), rng.integers(-1, 2, 40)
    axes = plot.grid(jg.Gaussian.from_cov([[0, 0], [1, 1]], np.eye(2)), x, groups=groups, columns=1)
    for index, ax in enumerate(axes):
        assert_allclose(ax.collections[0].get_offsets(), x[groups == index])
        assert_allclose(ax.patches[0].center, index)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"probability": 95}, "between 0 and 1"),
        ({"coordinates": (0, 3)}, "out of range"),
        ({"coordinates": (0, 1, 2)}, "two positions or names"),
        ({"coordinates": ("a", "b")}, "no coordinate is named 'a'"),
        ({"data": np.ones((5, 2))}, r"shape \(..., n, 3\)"),
        ({"data": np.ones((2, 5, 3))}, "batch shape"),
        ({"labels": ["a", "b"]}, "3 entries"),
        ({"groups": [0, 0]}, "each row"),
    ],
)
def test_bad_input(g, options, words):
    with pytest.raises(ValueError, match=words):
        plot.grid(g, **options)
    assert not pyplot.get_fignums()


def test_a_band_holds_its_probability_and_names_stay_text():
    states = jg.Gaussian.diagonal([[0, 1], [0, 2], [0, 4]], [1, 9]).with_columns(["a", "$b$"])
    data = pd.DataFrame({"$b$": [5, 6, 7], "a": 0})
    ax = plot.band(states, data, coordinate="$b$", times=[10, 20, 30], ax=Figure().subplots())
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[10, 1], [20, 2], [30, 4]])
    shaded, points = ax.collections
    edges = shaded.get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose(
        [edges.min(), edges.max()], [1 - 3 * 1.959964, 4 + 3 * 1.959964], 1e-5
    )
    np.testing.assert_array_equal(points.get_offsets()[:, 1], [5, 6, 7])
    assert ax.get_ylabel() == "$b$" and not ax.yaxis.label.get_parse_math()
    with pytest.raises(ValueError, match=r"data must have shape \(3,\)"):
        plot.band(states, np.zeros(4))
