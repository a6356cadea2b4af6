"""The conformance suite on every kind of arithmetic."""

import jax
import numpy as np
import pytest
from lowering import usual_path
from operations import OPERATIONS, conform, problem

import jaxgauss as jg


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "fit_known_mean"])
@pytest.mark.exhaustive
def test_route(route, rng, dtype, name):
    conform(name, "full", problem(rng, (19,), 3, dtype=dtype))


def test_the_route_is_really_taken(route):
    text = jax.jit(jg.logpdf).lower(np.ones(3), np.ones(3), np.eye(3)).as_text()
    library = "potrf" in text or "stablehlo.cholesky" in text
    loops = "stablehlo.while" in usual_path(jg.logpdf, np.ones(3), np.ones(3), np.eye(3))
    assert route == ("library" if library else "lanes" if loops else "scalar")
