"""What a compiled kernel knows of its operands, and what it learns only when it runs."""

import enum
from typing import Any, NamedTuple


class Sharing(enum.Enum):
    OWN = "each problem has its own"
    SHARED = "all problems have the same"
    INDEXED = "some problems have the same, and a list says which"


class Use(enum.Enum):
    WHOLE = "it is loaded or stored once for each task"
    POINTS = "the feeder passes it through the kernel, a block of points at a time"
    ROWS = "the kernel reads its rows itself"
    CARRIED = "each step over the rows gives its value for the next"
    SUMMED = "a result that is added up over the blocks of points"


class Operand(NamedTuple):
    shape: tuple[int, ...]
    """As the kernel sees it."""
    sharing: Sharing
    use: Use


class Layout(NamedTuple):
    kind: str
    operands: tuple[Operand, ...]
    results: tuple[Operand, ...]
    block: int
    """The points in a block, or 0 if no operand comes in blocks."""
    segmented: bool
    """Whether a problem may be several tasks."""
    reverse: bool = False
    """Whether steps go from the last row to the first."""

    @property
    def inputs(self) -> int:
        """The buffers that it reads: the operands, and a list for each that is indexed."""
        return sum(1 + (own.sharing is Sharing.INDEXED) for own in self.operands)

    @property
    def sizes(self) -> int:
        """The length of `Sizes.flat`."""
        return len(Sizes._fields) - 1 + len(self.operands)


class Sizes(NamedTuple):
    """Python integers when a kernel is called, and values inside it."""

    tasks: Any
    segments: Any
    """Of each problem."""
    rows: Any
    """Or points, of each problem."""
    segment_rows: Any
    lengths: Any
    """For each operand, the number of different ones."""

    def flat(self) -> list[Any]:
        return [*self[:-1], *self.lengths]

    @classmethod
    def of(cls, flat: list[Any]) -> "Sizes":
        fixed = len(cls._fields) - 1
        return cls._make([*flat[:fixed], flat[fixed:]])
