"""The conformance suite on every kind of arithmetic."""

import pytest
from operations import OPERATIONS, conform, problem


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name != "fit_known_mean"])
def test_route(route, rng, dtype, name):
    conform(name, "full", problem(rng, (19,), 3, dtype=dtype))
