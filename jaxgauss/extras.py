"""Saying which extra supplies an optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Goes around the imports that the optional dependencies named `extra` supply."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{error}. This part of jaxgauss needs its "{extra}" extra: in a clone, run'
            f' pip install ".[{extra}]"',
            name=error.name,
        ) from error
