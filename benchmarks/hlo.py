"""What a program that XLA compiled for a GPU does, on the path where no branch is taken."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:.*\n)*?)\}", re.M)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(,.*)?$", re.M)
_NO_LAUNCH = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}


class Instruction(NamedTuple):
    type: str
    operation: str
    operands: str
    attributes: str

    @property
    def bytes(self) -> int:
        arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", self.type)
        return sum(
            int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
            for bits, shape in arrays
        )

    def called(self, key: str) -> str:
        return re.search(rf"{key}=%([^\s,]+)", self.attributes)[1]


@dataclass
class Counts:
    launches: int = 0
    waits: int = 0
    """For the host, which must read a flag to decide a branch or the end of a loop."""
    loops: int = 0
    written: int = 0
    """Bytes."""


def counted(text: str) -> Counts:
    """A loop of unknown length counts once."""
    counts, bodies = Counts(), {}
    for entry, name, lines in _COMPUTATION.findall(text):
        found = {own: Instruction(*rest) for own, *rest in _INSTRUCTION.findall(lines)}
        bodies[entry or name] = found

    def written(own: Instruction) -> int:
        inside = bodies[own.called("calls")] if own.operation == "fusion" else {"": own}
        root = list(inside.values())[-1]
        if own.operation == "fusion" and root.operation == "dynamic-update-slice":
            return inside[re.findall(r"%([^\s,]+)", root.operands)[1]].bytes
        return own.bytes

    def visit(name: str, times: int) -> None:
        for own in bodies[name].values():
            if own.operation == "while":
                length = re.search(r'known_trip_count":\{"n":"(\d+)', own.attributes)
                counts.loops, counts.waits = counts.loops + 1, counts.waits + times * (not length)
                visit(own.called("body"), times * (int(length[1]) if length else 1))
            elif own.operation == "conditional":
                counts.waits += times
            elif own.operation == "call":
                visit(own.called("to_apply"), times)
            elif own.operation not in _NO_LAUNCH:
                counts.launches += times
                counts.written += times * written(own)

    visit("ENTRY ", 1)
    return counts
