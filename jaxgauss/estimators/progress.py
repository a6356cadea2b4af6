"""A progress bar for an iteration that runs inside a compiled program."""

import contextlib
from collections.abc import Iterator

import jax
from jax import Array
from tqdm.auto import tqdm

_bars: list[tqdm] = []
"""Those that are open. A compiled program outlives its call, so it cannot hold its own."""


@contextlib.contextmanager
def bar(shown: bool) -> Iterator[None]:
    with tqdm(unit=" steps", disable=not shown) as own:
        _bars.append(own)
        try:
            yield
        finally:
            jax.effects_barrier()
            _bars.remove(own)


def advance(running: Array) -> None:
    for own in _bars[-1:]:
        own.set_postfix(running=int(running), refresh=False)
        own.update()
