"""The back end that leaves a kernel to XLA, under `vmap`."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxgauss.engine import hopeful, operations
from jaxgauss.engine.call import Call, Shape


def run(call: Call, platform: str, problems: Shape, operands: Sequence[Array]) -> Sequence[Array]:
    function = call.evaluate if platform == "cpu" else partial(hopeful.run, call.evaluate)
    if call.stacked:
        function = call.evaluate
        whole = (jnp.broadcast_to(a, problems + a.shape[-2:]) for a in operands)
        operands = [a.reshape(math.prod(problems), *a.shape[-2:]) for a in whole]
    else:
        # What is not mapped is computed once, so a shared matrix is factorised once.
        for axis in reversed(range(len(problems))):
            function = jax.vmap(
                function, tuple(None if a.shape[axis] == 1 else 0 for a in operands)
            )
        operands = [
            a.reshape(*(n for n in a.shape[:-2] if n != 1), *a.shape[-2:]) for a in operands
        ]
    # The default precision of a product on recent GPUs keeps 10 bits.
    with operations.on_xla(platform), jax.default_matmul_precision("highest"):
        return function(*operands)
