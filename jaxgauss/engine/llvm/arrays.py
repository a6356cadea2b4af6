"""The arrays of generated code: formulas for their entries, lists of values, or working memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxgauss.engine import thresholds
from jaxgauss.engine.llvm.code import Code
from jaxgauss.engine.llvm.values import DTYPES, KINDS, Value

Shape = tuple[int, ...]


class Array:
    """An array of one problem. `at(*index)` writes the code for an entry, and gives its value."""

    def __init__(
        self, code: Code, shape: Shape, kind: str, varying: bool, at: Any = None, cheap: bool = True
    ) -> None:
        """It is `cheap` if no arithmetic lies behind an entry, so reading twice is no waste."""
        self.code, self.shape, self.kind, self.varying = code, tuple(shape), kind, varying
        self.at, self.cheap = at, cheap
        self.factors: Sequence[Array] = ()
        """If it is a product that has not been computed, which a sum may then fuse."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: Any) -> Value:
        return self.at(*index)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise NotImplementedError

    def offset(self, index: Sequence[Any]) -> Any:
        return sum(i * math.prod(self.shape[axis + 1 :]) for axis, i in enumerate(index))

    def flat(self, offset: Any) -> Value:
        """The entry at this place in row-major order."""
        index = [0] * len(self.shape)
        long = [axis for axis, length in enumerate(self.shape) if length > 1]
        for axis in reversed(long[1:]):
            offset, index[axis] = offset // self.shape[axis], offset % self.shape[axis]
        for axis in long[:1]:
            index[axis] = offset
        return self[index]

    def view(self, shape: Shape, move: Callable[..., Sequence[Any]]) -> "Array":
        """The array whose entry at `index` is the entry of this one at `move(*index)`."""
        return Array(
            self.code, shape, self.kind, self.varying, lambda *i: self[move(*i)], self.cheap
        )

    def computed(self) -> "Array":
        """An array that is `cheap`."""
        return (
            self if self.cheap else empty(self.code, self.shape, self.kind, self.varying).fill(self)
        )

    def stored(self, varying: bool) -> "Stored":
        return Stored(self.code, self.shape, self.kind, varying).fill(self)

    def fill(self, source: "Array", move: Any = lambda *i: i, written_out: bool = False) -> Any:
        """Write each entry of `source` at `move(*index)`."""

        def copy(*index: Any) -> None:
            self[move(*index)] = source[index]

        nest(self.code, source.shape, copy, written_out or isinstance(self, Registers))
        return self


class Stored(Array):
    """In memory, in row-major order, with the lanes of each entry side by side."""

    def __init__(
        self, code: Code, shape: Shape, kind: str, varying: bool, base: Any = None
    ) -> None:
        super().__init__(code, shape, kind, varying, lambda *i: self.flat(self.offset(i)))
        # Vectors of single bits are slow to load and store without AVX-512.
        self.held = "i32" if kind == "i1" else kind
        width = DTYPES[self.held].itemsize * (code.lanes if varying else 1)
        self.base: Value = base or code.allocate(max(self.size, 1) * width)

    def address(self, offset: Any) -> Value:
        return self.code.address(self.base, self.code.type(self.held, self.varying), offset)

    def flat(self, offset: Any) -> Value:
        code = self.code
        if not (isinstance(offset, Value) and offset.varying):
            return code.load(self.address(offset), self.held, self.varying).to(self.kind)
        offset = offset * code.lanes + lane_numbers(code) if self.varying else offset
        places, everywhere = code.address(self.base, self.held, offset), code.constant(True, "i1")
        zero = code.splat(code.constant(0, self.held))
        name = f"llvm.masked.gather.v{code.lanes}{self.held}"
        code.declarations[name] = (
            f"declare {zero.type} @{name}({places.type}, i32, {code.type('i1', True)}, {zero.type})"
        )
        gather = f"call {zero.type} @{name}({places}, i32 4, {code.splat(everywhere)}, {zero})"
        code.use(places)
        return code.emit(gather, self.held, True).to(self.kind)

    def __setitem__(self, index: Any, value: Any) -> None:
        value = self.code.splat(self.code.value(value, self.kind).to(self.held), self.varying)
        self.code.store(value, self.address(self.offset(index)))

    def stored(self, varying: bool) -> "Stored":
        return self if varying == self.varying else super().stored(varying)


class Registers(Array):
    """A list of values. It is copied to memory only if it is read at an index that is not known."""

    def __init__(
        self, code: Code, shape: Shape, kind: str, varying: bool, values: Any = None
    ) -> None:
        super().__init__(code, shape, kind, varying, lambda *i: self.flat(self.offset(i)))
        self.values: list[Any] = values or [None] * self.size
        self.depth, self.copy, self.copy_scope = len(code.scopes), None, None

    def __setitem__(self, index: Any, value: Any) -> None:
        self.values[self.offset(index)] = self.code.value(value, self.kind)

    def entry(self, offset: int) -> Value:
        return self.values[offset]

    def flat(self, offset: Any) -> Value:
        if isinstance(offset, int) or self.size == 1:
            return self.entry(offset if self.size > 1 else 0)
        if self.copy is None or self.copy_scope not in self.code.scopes:
            scopes = self.code.scopes
            first = next((i for i in range(self.depth, len(scopes)) if scopes[i].is_loop), None)
            self.copy_scope = scopes[-1 if first is None else first - 1]
            if first is None:
                self.copy = self.stored(self.varying)
            else:
                with self.code.ahead_of(scopes[first]):
                    self.copy = self.stored(self.varying)
        return self.copy.flat(offset)

    def stored(self, varying: bool) -> Stored:
        copy = Stored(self.code, self.shape, self.kind, varying)
        for offset, index in enumerate(np.ndindex(self.shape)):
            copy[index] = self.flat(offset)
        return copy


def is_small(code: Code, size: int) -> bool:
    """Whether so many entries are written out one by one. Rare paths loop, to compile sooner."""
    return size <= (1 if code.rare else code.unrolling * thresholds.WRITTEN_OUT_ENTRIES)


def empty(code: Code, shape: Shape, kind: str, varying: bool) -> Array:
    return (Registers if is_small(code, math.prod(shape)) else Stored)(code, shape, kind, varying)


def nest(code: Code, shape: Shape, step: Callable[..., object], written_out: bool) -> None:
    """`step(*index)` for every index."""
    if written_out or not shape:
        for index in np.ndindex(shape):
            step(*index)
    elif len(shape) == 1 and not code.rare:
        # Several entries in each turn share the cost of the loop and of their addresses.
        whole = shape[0] - shape[0] % 4
        code.each(0, whole // 4, lambda i: [step(4 * i + k) for k in range(4)])
        for i in range(whole, shape[0]):
            step(i)
    else:
        code.each(0, shape[0], lambda i: nest(code, shape[1:], lambda *j: step(i, *j), False))


def constant(code: Code, numbers: Any, dtype: np.dtype) -> Array:
    numbers, kind = np.asarray(numbers, dtype), KINDS[dtype.name]
    entries = numbers.ravel().tolist()
    if len(entries) == 1:
        return Array(code, numbers.shape, kind, False, lambda *_: code.constant(entries[0], kind))
    name, held = f"@table{len(code.declarations)}", "i32" if kind == "i1" else kind
    listed = ", ".join(f"{held} {Value.spelled(entry, kind)}" for entry in entries)
    code.declarations[name] = f"{name} = private constant [{len(entries)} x {held}] [{listed}]"
    table = Stored(code, numbers.shape, kind, False, code.outside(name))

    def at(*index: Any) -> Value:
        offset = table.offset(index)
        return code.constant(entries[offset], kind) if isinstance(offset, int) else table[index]

    return Array(code, numbers.shape, kind, False, at)


def lane_numbers(code: Code) -> Value:
    if code.lanes == 1:
        return code.constant(0, "i64")
    return Value(code, f"<{', '.join(f'i64 {i}' for i in range(code.lanes))}>", "i64", True)


class Passed:
    """Arrays that leave a branch or go round a loop: small ones as values, others by address."""

    def __init__(self, code: Code, types: Sequence[tuple[Shape, str, bool]]) -> None:
        """Each type is a shape, a kind and whether it varies."""
        self.code, self.types = code, types
        self.small = [is_small(code, math.prod(own[0])) for own in types]

    @classmethod
    def of(cls, code: Code, types: Sequence[Any], varying: Sequence[bool]) -> "Passed":
        pairs = zip(types, varying, strict=True)
        return cls(code, [(t.shape, KINDS[t.dtype.name], v) for t, v in pairs])

    def loop(self, state: Sequence[Array], going: Any, step: Any) -> list[Array]:
        """`while going(state): state = step(state)`."""
        code, types = self.code, self.types
        # A step reads one copy of each large array and writes the other. Then they change places.
        large = [i for i, small in enumerate(self.small) if not small]
        spare, count = [Stored(code, *types[i]).base for i in large], len(large)

        def advance(now: list[Value]) -> list[Value]:
            old: list[Any] = self.unpack(now[count:])
            spares = {i: Stored(code, *types[i], now[k]) for k, i in enumerate(large)}
            new = self.pack(step(old), lambda i, a, _: spares[i].fill(a))
            return [old[i].base for i in large] + new

        start = self.pack(state, lambda i, a, _: Stored(code, *types[i]).fill(a))
        last = code.repeat(spare + start, lambda now: going(self.unpack(now[count:])), advance)
        return self.unpack(last[count:])

    def pack(self, given: Sequence[Array], store: Any = lambda i, a, v: a.stored(v)) -> list[Value]:
        values = []
        for i, (a, (shape, _, varying)) in enumerate(zip(given, self.types, strict=True)):
            if self.small[i]:
                values += [self.code.splat(a[index], varying) for index in np.ndindex(shape)]
            else:
                values.append(store(i, a, varying).base)
        return values

    def unpack(self, values: Sequence[Value]) -> list[Array]:
        rest = iter(values)
        return [
            Registers(self.code, *own, [next(rest) for _ in range(math.prod(own[0]))])
            if small
            else Stored(self.code, *own, next(rest))
            for own, small in zip(self.types, self.small, strict=True)
        ]
