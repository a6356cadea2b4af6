"""Saying which members of a batch are at fault."""

from typing import Any

import numpy as np
from jax import Array

from jaxgauss import unstable

SHOWN = 5
"""How many positions or names a message lists."""
USE_FLOAT64 = 'or pass float64 arrays after jax.config.update("jax_enable_x64", True)'


def fetched(array: Any) -> np.ndarray:
    """`array` on this host, even if other hosts hold parts of it."""
    if isinstance(array, Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return np.asarray(unstable.process_allgather(array, tiled=True))
    return np.asarray(array)


def positions(mask: Any) -> str:
    """Words for where `mask` is true, such as " at batch positions 1, 4". Empty without a batch."""
    mask = np.asarray(mask)
    if mask.ndim == 0:
        return ""
    found = np.argwhere(mask)
    shown = ", ".join(
        str(row[0] if len(row) == 1 else tuple(row)) for row in found[:SHOWN].tolist()
    )
    more = f" and {len(found) - SHOWN:,} more" if len(found) > SHOWN else ""
    return f" at batch position{'s' * (len(found) > 1)} {shown}{more}"


def refuse(name: str, causes: dict[str, Any], advice: str = "") -> None:
    """Raise if any of the masks in `causes` is true, giving each position its first cause only."""
    explained, faults = np.False_, []
    for cause, mask in causes.items():
        mask = fetched(mask) & ~explained
        explained = explained | mask
        if mask.any():
            faults.append(cause + positions(mask))
    if faults:
        raise ValueError(f"{name} " + ", and ".join(faults) + advice)
