"""Programs lowered for CUDA, which needs no card."""

import re

import jax


def for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def exact_products(text):
    """The matrix products of a program, none of which may run in TF32."""
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    return products
