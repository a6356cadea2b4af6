"""The numbers of generated code. Python's operators on them write the instructions."""

import operator
import struct
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from jaxgauss.engine.llvm.code import Code
    from jaxgauss.engine.llvm.scratch import Room

KINDS = {"float32": "float", "float64": "double", "int32": "i32", "int64": "i64", "bool": "i1"}
DTYPES = {kind: np.dtype(name) for name, kind in KINDS.items()}
REAL = {"float": "f32", "double": "f64"}
"""The floating-point kinds, and their suffixes in the names of LLVM's intrinsics."""


def _arithmetic(integer: str, real: str = "", fold: Any = None, reflected: bool = False) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        a, b = self.code.alike(other, self) if reflected else self.code.alike(self, other)
        if fold and a.kind not in REAL and a.known is not None and b.known is not None:
            return a.code.constant(fold(a.known, b.known), a.kind)
        return a.like(f"{real if a.kind in REAL else integer} {a}, {b.text}")

    return method


def _comparison(integer: str, real: str, fold: Any) -> Any:
    def method(self: "Value", other: Any) -> "Value":
        a, b = self.code.alike(self, other)
        if a.known is not None and b.known is not None:
            return a.code.constant(fold(a.known, b.known), "i1")
        test = f"fcmp {real}" if a.kind in REAL else f"icmp {integer}"
        return a.like(f"{test} {a}, {b.text}", "i1")

    return method


class Value:
    """A number: a vector with one entry for each lane if it is `varying`, or else a scalar."""

    __slots__ = ("code", "kind", "known", "rooms", "text", "varying")

    def __init__(
        self, code: "Code", text: str, kind: str, varying: bool, known: Any = None
    ) -> None:
        self.code, self.text, self.kind, self.varying, self.known = code, text, kind, varying, known
        self.rooms: tuple[Room, ...] | None = None
        """For an address, the working memory that it may point into. None stands for any."""

    def into(self, *addresses: "Value") -> "Value":
        """This address, marked as pointing wherever one of those does."""
        if all(a.rooms is not None for a in addresses):
            self.rooms = tuple(dict.fromkeys(room for a in addresses for room in a.rooms or ()))
        return self

    @staticmethod
    def spelled(number: Any, kind: str) -> str:
        if kind not in REAL:
            return str(int(number))
        return "0x" + struct.pack(">d", DTYPES[kind].type(number)).hex()

    @property
    def type(self) -> str:
        return self.code.type(self.kind, self.varying)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def like(self, instruction: str, kind: str = "") -> "Value":
        return self.code.pure(instruction, kind or self.kind, self.varying)

    def to(self, kind: str) -> "Value":
        if kind == self.kind:
            return self
        if self.known is not None:
            return self.code.constant(np.array(self.known).astype(DTYPES[kind]).item(), kind)
        if kind == "i1":
            return self.differs(0)
        target, wider = self.code.type(kind, self.varying), kind in ("double", "i64")
        if self.kind in REAL:
            cast = "fptosi" if kind not in REAL else "fpext" if wider else "fptrunc"
        elif self.kind == "i1":
            cast = "uitofp" if kind in REAL else "zext"
        else:
            cast = "sitofp" if kind in REAL else "sext" if wider else "trunc"
        converted = self.like(f"{cast} {self} to {target}", kind)
        # LLVM leaves a conversion out of range undefined, and an index must be some number.
        return converted.like(f"freeze {converted}") if cast == "fptosi" else converted

    __add__ = __radd__ = _arithmetic("add", "fadd", operator.add)
    __sub__ = _arithmetic("sub", "fsub", operator.sub)
    __rsub__ = _arithmetic("sub", "fsub", operator.sub, reflected=True)
    __mul__ = __rmul__ = _arithmetic("mul", "fmul", operator.mul)
    __truediv__ = _arithmetic("sdiv", "fdiv")
    __rtruediv__ = _arithmetic("sdiv", "fdiv", reflected=True)
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__ = _arithmetic("and", fold=operator.and_), _arithmetic("or", fold=operator.or_)
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__ = _comparison("slt", "olt", operator.lt), _comparison("sle", "ole", operator.le)
    __gt__, __ge__ = _comparison("sgt", "ogt", operator.gt), _comparison("sge", "oge", operator.ge)
    equals, differs = _comparison("eq", "oeq", operator.eq), _comparison("ne", "une", operator.ne)

    def __invert__(self) -> "Value":
        return self.equals(0)

    def __neg__(self) -> "Value":
        return self.like(f"fneg {self}") if self.kind in REAL else 0 - self

    def __abs__(self) -> "Value":
        return (
            self.code.intrinsic("fabs", self) if self.kind in REAL else self.code.most(self, -self)
        )


class Index:
    """A sum of multiples of loop counters, plus a constant. It is the same in every lane.

    Keeping the constant apart lets neighbouring entries share one address calculation.
    """

    __slots__ = ("constant", "terms")

    def __init__(self, terms: tuple[tuple[Value, int], ...], constant: int = 0) -> None:
        self.terms, self.constant = terms, constant

    @staticmethod
    def of(value: Value) -> Any:
        """`value` in the form that suits an index best."""
        value = value.to("i64")
        if value.varying:
            return value
        return Index(((value, 1),)) if value.known is None else value.known

    def value(self) -> Value:
        first, *rest = (term if factor == 1 else term * factor for term, factor in self.terms)
        return sum([*rest, self.constant] if self.constant else rest, first)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Value):
            return other + self.value()
        if isinstance(other, Index):
            return Index(self.terms + other.terms, self.constant + other.constant)
        return Index(self.terms, self.constant + int(other))

    def __mul__(self, factor: int) -> "Index":
        return Index(tuple((v, own * factor) for v, own in self.terms), self.constant * factor)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> Any:
        return self + other * -1

    def __rsub__(self, other: Any) -> Any:
        return self * -1 + other

    def __floordiv__(self, divisor: int) -> Any:
        return Index.of(self.value() // divisor)

    def __mod__(self, divisor: int) -> Any:
        return Index.of(self.value() % divisor)
