"""Writing the text of one LLVM function: instructions, loops, branches and working memory.

Text is many times faster to write than llvmlite's objects, which matters for the first call.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxgauss.engine.llvm import scratch
from jaxgauss.engine.llvm.scratch import Room
from jaxgauss.engine.llvm.values import REAL, Index, Value

ALIGNMENT = 64
Way = Callable[[], Iterable[Value] | None]


@dataclass(eq=False)
class Scope:
    """The body of the function, of a loop or of a branch. Its values are unknown outside it."""

    is_loop: bool
    before: list[Any]
    """A place for instructions that run once, just ahead of it."""
    start: int = 0
    seen: list[str] = field(default_factory=list)
    rooms: list[Room] = field(default_factory=list)
    """Of a loop, the older working memory that it uses, and so needs until its end."""


def _aligned(kind: str) -> int:
    return 8 if kind in ("double", "i64", "ptr") else 4


class Code:
    def __init__(self, lanes: int, registers: int, *, on_card: bool = False) -> None:
        self.lanes, self.registers, self.on_card = lanes, registers, on_card
        self.scopes = [Scope(False, [])]
        self.lines: list[Any] = ["entry:", self.scopes[0].before]
        self.declarations: dict[str, str] = {}
        self.block, self.rare = "entry", False
        self._names, self._seen, self._rooms, self._hoisted = itertools.count(), {}, [], None

    @property
    def unrolling(self) -> int:
        """Multiplies the sizes up to which code is written out.

        A GPU thread has many registers, and an array that it indexes in a loop is far slower.
        """
        return 6 if self.on_card else 1

    def text(self, signature: str) -> tuple[str, int]:
        """The function, and the bytes of working memory that it needs.

        On a card those are on the stack. Otherwise they come from the argument `%scratch`.
        """

        def flat(lines: list[Any]) -> str:
            return "\n".join(line if isinstance(line, str) else flat(line) for line in lines)

        offsets = scratch.offsets(self._rooms)
        size = max((start + room.size for room, start in offsets.items()), default=0)
        rooms = [f"%scratch = alloca [{size} x i8], align 16"] * self.on_card
        rooms += [f"{r.name} = getelementptr i8, ptr %scratch, i64 {n}" for r, n in offsets.items()]
        lines = flat([self.lines[0], rooms, self.lines[1:]])
        body = f"define {signature} nounwind {{\n{lines}\nret void\n}}"
        return "\n".join([*self.declarations.values(), body]), size

    def type(self, kind: str, varying: bool) -> str:
        return f"<{self.lanes} x {kind}>" if varying else kind

    def emit(self, instruction: str, kind: str, varying: bool = False) -> Value:
        name = f"%v{next(self._names)}"
        self.lines.append(f"{name} = {instruction}")
        return Value(self, name, kind, varying)

    def pure(self, instruction: str, kind: str, varying: bool = False) -> Value:
        """`emit`, unless the same instruction has already run."""
        if instruction not in self._seen:
            self._seen[instruction] = self.emit(instruction, kind, varying)
            self.scopes[-1].seen.append(instruction)
        return self._seen[instruction]

    def constant(self, number: Any, kind: str) -> Value:
        return Value(self, Value.spelled(number, kind), kind, False, number)

    def value(self, a: Any, kind: str = "i64") -> Value:
        if isinstance(a, Index):
            return a.value()
        return a if isinstance(a, Value) else self.constant(a, kind)

    def splat(self, a: Value, varying: bool = True) -> Value:
        if a.varying or not varying or self.lanes == 1:
            return a
        if a.known is not None:
            return Value(self, f"splat ({a})", a.kind, True, a.known)
        one = self.pure(f"insertelement {self.type(a.kind, True)} poison, {a}, i32 0", a.kind, True)
        return one.like(f"shufflevector {one}, {one}, <{self.lanes} x i32> zeroinitializer").into(a)

    def alike(self, *operands: Any) -> list[Value]:
        """As values of one type. Python numbers take the kind of the others."""
        kind = next((a.kind for a in operands if isinstance(a, Value)), "i64")
        values = [self.value(a, kind) for a in operands]
        varying = any(a.varying for a in values)
        return [self.splat(a, varying) for a in values]

    def call(self, name: str, kind: str, varying: bool, *arguments: Value) -> Any:
        result, types = self.type(kind, varying), ", ".join(a.type for a in arguments)
        self.declarations[name] = f"declare {result} @{name}({types})"
        instruction = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if kind == "void":
            self.use(*(a for a in arguments if a.kind == "ptr"))
            return self.lines.append(instruction)
        return self.pure(instruction, kind, varying)

    def intrinsic(self, name: str, *operands: Any) -> Value:
        a, *_ = operands = tuple(self.alike(*operands))
        suffix = f"v{self.lanes}" * a.varying + REAL.get(a.kind, a.kind)
        return self.call(f"llvm.{name}.{suffix}", a.kind, a.varying, *operands)

    def where(self, test: Value, a: Any, b: Any) -> Value:
        a, b = self.alike(a, b)
        if test.known is not None:
            return a if test.known else b
        test, a, b = self.alike(test, a, b)
        return a.like(f"select {test}, {a}, {b}").into(a, b)

    def most(self, a: Any, b: Any) -> Value:
        return self._extreme("smax", Value.__gt__, a, b)

    def least(self, a: Any, b: Any) -> Value:
        return self._extreme("smin", Value.__lt__, a, b)

    def _extreme(self, name: str, beats: Any, a: Any, b: Any) -> Value:
        a, b = self.alike(a, b)
        if a.kind in REAL or (a.known is not None and b.known is not None):
            return self.where(beats(a, b) | a.differs(a), a, b)
        return self.intrinsic(name, a, b)

    def anywhere(self, test: Value) -> Value:
        if not test.varying:
            return test
        return self.call(f"llvm.vector.reduce.or.v{self.lanes}i1", "i1", False, test)

    def outside(self, text: str) -> Value:
        """An address that is not in working memory."""
        return Value(self, text, "ptr", False).into()

    def allocate(self, size: int) -> Value:
        now = next(self._names)
        first = now if self._hoisted is None else self._hoisted.start
        address = Value(self, f"%v{now}", "ptr", False)
        address.rooms = (Room(address.text, size + -size % ALIGNMENT, first, now),)
        self._rooms += address.rooms
        return address

    def use(self, *addresses: Value) -> None:
        """Notes that the next instruction reads or writes there."""
        now = next(self._names)
        for address in addresses:
            for room in self._rooms if address.rooms is None else address.rooms:
                room.last = now
                later = (own for own in self.scopes if own.is_loop and own.start >= room.first)
                for loop in itertools.islice(later, 1):
                    loop.rooms.append(room)

    def address(self, base: Value, entry: str, index: Any) -> Value:
        """Of number `index` in an array of the type `entry`."""
        if isinstance(index, Index) and index.constant:
            base, index = self.address(base, entry, Index(index.terms)), index.constant
        if isinstance(index, int) and not index:
            return base
        index = self.value(index)
        return self.pure(f"getelementptr {entry}, {base}, {index}", "ptr", index.varying).into(base)

    def load(self, address: Value, kind: str, varying: bool = False) -> Value:
        self.use(address)
        return self.emit(
            f"load {self.type(kind, varying)}, {address}, align {_aligned(kind)}", kind, varying
        )

    def store(self, value: Any, address: Value) -> None:
        self.use(address)
        self.lines.append(f"store {value}, {address}, align {_aligned(value.kind)}")

    @contextlib.contextmanager
    def ahead_of(self, scope: Scope) -> Iterator[None]:
        usual = self.lines, self._seen, self.scopes, self._hoisted
        self.lines, self._seen, self._hoisted = scope.before, {}, scope
        self.scopes = [self.scopes[0], Scope(False, [])]
        yield
        self.lines, self._seen, self.scopes, self._hoisted = usual

    def _label(self) -> str:
        return f"b{next(self._names)}"

    def _enter(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def _leave_scope(self) -> None:
        scope, now = self.scopes.pop(), next(self._names)
        for instruction in scope.seen:
            del self._seen[instruction]
        for room in scope.rooms:
            room.last = now

    def repeat(self, state: Sequence[Value], test: Any, step: Any) -> list[Value]:
        """`while test(state): state = step(state)`. Its addresses may only change places."""
        head, body, after, origin = self._label(), self._label(), self._label(), self.block
        self.scopes.append(Scope(True, before := [], next(self._names)))
        self.lines += [before, f"br label %{head}"]
        self._enter(head)
        self.lines.append(phis := [])
        now = [Value(self, f"%v{next(self._names)}", a.kind, a.varying) for a in state]
        addresses = [a for a in state if a.kind == "ptr"]
        now = [a.into(*addresses) for a in now]
        going = test(now)
        self.lines.append(f"br {going}, label %{body}, label %{after}")
        self._enter(body)
        for own, first, new in zip(now, state, step(now), strict=True):
            sources = (
                f"[{first.text}, %{origin}], [{self.splat(new, own.varying).text}, %{self.block}]"
            )
            phis.append(f"{own.text} = phi {own.type} {sources}")
        self.lines.append(f"br label %{head}")
        self._leave_scope()
        self._enter(after)
        return now

    def fold(self, start: Any, stop: Any, state: Sequence[Value], step: Any) -> list[Value]:
        """`for i in range(start, stop): state = step(i, state)`."""
        if isinstance(start, int) and isinstance(stop, int) and stop <= start + 1:
            return list(step(start, state) if stop > start else state)
        end = self.value(stop)

        def counted(now: list[Value]) -> list[Value]:
            new = step(Index.of(now[0]), now[1:])
            return [now[0] + 1, *new]

        return self.repeat([self.value(start), *state], lambda now: now[0] < end, counted)[1:]

    def each(self, start: Any, stop: Any, step: Callable[[Any], object]) -> None:
        self.fold(start, stop, [], lambda i, state: (step(i), state)[1])

    def branch(self, test: Value, usual: Way, rare: Way) -> list[Value]:
        """`rare()` if `test`, or else `usual()`. Both give values of the same types."""
        labels, after, ends = (self._label(), self._label()), self._label(), []
        weights = '!prof !{!"branch_weights", i32 1, i32 1000}'
        self.lines.append(f"br {test}, label %{labels[1]}, label %{labels[0]}, {weights}")
        was_rare = self.rare
        for label, method in zip(labels, (usual, rare), strict=True):
            self._enter(label)
            self.scopes.append(Scope(False, []))
            self.rare = was_rare or method is rare
            ends.append([(a, self.block) for a in list(method() or ())])
            self.lines.append(f"br label %{after}")
            self._leave_scope()
        self.rare = was_rare
        self._enter(after)
        return [
            self.emit(f"phi {a.type} [{a.text}, %{i}], [{b.text}, %{j}]", a.kind, a.varying).into(
                a, b
            )
            for (a, i), (b, j) in zip(*ends, strict=True)
        ]
