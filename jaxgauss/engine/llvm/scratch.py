"""Working memory, in which arrays share a place if they are never needed at the same time."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(eq=False)
class Room:
    """Some bytes, and the span of the code in which they are used, counted in instructions."""

    name: str
    size: int
    first: int
    last: int = 0


def offsets(rooms: Sequence[Room]) -> dict[Room, int]:
    """The largest rooms choose first, and each takes the lowest place that is free."""
    placed: dict[Room, int] = {}
    for room in sorted(rooms, key=lambda own: -own.size):
        rivals = (own for own in placed if own.first <= room.last and room.first <= own.last)
        start = 0
        for rival in sorted(rivals, key=placed.__getitem__):
            if start + room.size <= placed[rival]:
                break
            start = max(start, placed[rival] + rival.size)
        placed[room] = start
    return placed
