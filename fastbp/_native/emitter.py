"""Writing LLVM IR with Python's operators. A `Value` is a number, a pointer or a whole vector."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from fastbp._native.numba_types import precision, tag_access

BYTE, INT32, INT = map(ir.IntType, (8, 32, 64))
SINGLE, DOUBLE = ir.FloatType(), ir.DoubleType()


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _operator(on_floats: str, on_integers: str, reflected: bool = False) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        operands = (self.ir, self.like(other).ir)[:: -1 if reflected else 1]
        if self.is_float:
            return self.wrap(getattr(self.builder, on_floats)(*operands, flags=("contract",)))
        return self.wrap(getattr(self.builder, on_integers)(*operands))

    return apply


def _comparison(symbol: str) -> Any:
    def compare(self: "Value", other: Any) -> "Value":
        on_floats = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        test = on_floats if self.is_float else self.builder.icmp_signed
        return self.wrap(test(symbol, self.ir, self.like(other).ir))

    return compare


class Value:
    """Python numbers that meet a value take its type, so a literal never widens float32."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.ir, self.type = builder, value, value.type
        self.is_float = _element(value.type) in (SINGLE, DOUBLE)

    def wrap(self, value: ir.Value) -> "Value":
        return Value(self.builder, value)

    def like(self, other: Any) -> "Value":
        """`other` in this value's type, repeated in every lane if this is a vector."""
        if not isinstance(other, Value):
            number = _element(self.type)(float(other) if self.is_float else other)
            other = self.wrap(number)
        if isinstance(self.type, ir.VectorType) and not isinstance(other.type, ir.VectorType):
            return other.cast(self.type.element).splat(self.type.count)
        return other.cast(_element(self.type))

    def cast(self, element: ir.Type) -> "Value":
        """The same number, or vector of numbers, or address, in another type."""
        source, builder = _element(self.type), self.builder
        wanted = ir.VectorType(element, self.type.count) if isinstance(self.type, ir.VectorType) else element
        if source == element:
            return self
        if element.is_pointer:
            convert = builder.bitcast if source.is_pointer else builder.inttoptr
        elif source.is_pointer:
            convert = builder.ptrtoint
        elif self.is_float:
            convert = builder.fpext if element == DOUBLE else builder.fptrunc
        elif element in (SINGLE, DOUBLE):
            convert = builder.sitofp
        else:
            convert = builder.trunc if element.width < source.width else builder.zext
        return self.wrap(convert(self.ir, wanted))

    def reinterpret(self, element: ir.Type) -> "Value":
        return self.wrap(self.builder.bitcast(self.ir, ir.VectorType(element, self.type.count)))

    def splat(self, lanes: int) -> "Value":
        empty = ir.VectorType(self.type, lanes)(ir.Undefined)
        return self.wrap(self.builder.insert_element(empty, self.ir, INT32(0))).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The given lanes of this vector joined with `other`."""
        picks = ir.VectorType(INT32, len(lanes))(list(lanes))
        return self.wrap(self.builder.shuffle_vector(self.ir, (other or self).ir, picks))

    def lane(self, index: Any) -> "Value":
        position = index.ir if isinstance(index, Value) else INT32(index)
        return self.wrap(self.builder.extract_element(self.ir, position))

    def __add__(self, other: Any) -> "Value":
        if self.type.is_pointer:
            return self.wrap(self.builder.gep(self.ir, [other.ir if isinstance(other, Value) else INT(other)]))
        return self._add(other)

    def __neg__(self) -> "Value":
        return self.wrap(self.builder.fneg(self.ir)) if self.is_float else 0 - self

    _add, __radd__ = _operator("fadd", "add"), _operator("fadd", "add", True)
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", True)
    __mul__, __rmul__ = _operator("fmul", "mul"), _operator("fmul", "mul", True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", True)
    __floordiv__, __lshift__ = _operator("", "udiv"), _operator("", "shl")
    __and__, __or__, __xor__ = _operator("", "and_"), _operator("", "or_"), _operator("", "xor")
    __lt__, __le__, __eq__ = _comparison("<"), _comparison("<="), _comparison("==")
    __gt__, __ge__, __ne__ = _comparison(">"), _comparison(">="), _comparison("!=")


def joined(parts: list[Value]) -> Value:
    while len(parts) > 1:
        pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
        parts = [low.shuffle(range(2 * low.type.count), high) for low, high in pairs]
    return parts[0]


def stack_slot(builder: ir.IRBuilder, kind: ir.Type) -> Value:
    with builder.goto_entry_block():
        return Value(builder, builder.alloca(kind))


class Variable:
    """A value that changes inside a loop or a branch. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._first = initial
        self._slot = stack_slot(initial.builder, initial.type).ir
        self.value = initial

    @property
    def value(self) -> Value:
        return self._first.wrap(self._first.builder.load(self._slot))

    @value.setter
    def value(self, new: Any) -> None:
        self._first.builder.store(self._first.like(new).ir, self._slot)


class Emitter:
    """Control flow, memory and calls, in the precision being compiled."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder
        self.lanes, self.panel = precision().lanes, precision().panel
        self.real = SINGLE if precision().itemsize == 4 else DOUBLE

    def integer(self, number: Any) -> Value:
        return number if isinstance(number, Value) else Value(self.builder, INT(number))

    def vector(self, number: Any) -> Value:
        return Value(self.builder, ir.VectorType(self.real, self.lanes)(None)).like(number)

    def padded(self, count: Value) -> Value:
        return (count + (self.lanes - 1)) & -self.lanes

    def lane_numbers(self, element: ir.Type, count: int = 0) -> Value:
        return Value(self.builder, ir.VectorType(element, count or self.lanes)(list(range(count or self.lanes))))

    def split(self, vectors: Value) -> list[Value]:
        """Undo `joined`."""
        return [vectors.shuffle(range(at, at + self.lanes)) for at in range(0, vectors.type.count, self.lanes)]

    def first_lanes(self, count: Value) -> Value:
        """A mask of the lanes before `count`."""
        return self.lane_numbers(INT32 if self.real == SINGLE else INT) < count

    def where(self, condition: Value, if_true: Any, if_false: Any) -> Value:
        model = next((side for side in (if_true, if_false) if isinstance(side, Value)), None) or self.vector(0)
        return model.wrap(self.builder.select(condition.ir, model.like(if_true).ir, model.like(if_false).ir))

    def maximum(self, x: Value, floor: Any) -> Value:
        """One instruction, and a NaN in `x` passes through."""
        return self.where(x < floor, x.like(floor), x)

    def minimum(self, x: Value, ceiling: Any) -> Value:
        return self.where(x > ceiling, x.like(ceiling), x)

    def reduce(self, vector: Value, combine: Any = Value.__add__, used: Value | None = None) -> Value:
        """Combine all lanes, in a fixed order. Those from `used` on must make no difference."""

        def folded(vector: Value, lanes: int) -> Value:
            while (half := vector.type.count // 2) >= lanes:
                vector = combine(vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half)))
            return vector

        near = 4 if self.real == SINGLE else 2  # 128 bits; the lanes beyond are slow to reach
        if used is not None and vector.type.count > near:
            first = Variable(vector.shuffle(range(near)))
            with self.when(used > near):
                first.value = folded(vector, near)
            vector = first.value
        return folded(vector, 1).lane(0)

    def any(self, mask: Value) -> Value:
        return self.bits(mask) != 0

    def bits(self, mask: Value) -> Value:
        return mask.wrap(self.builder.bitcast(mask.ir, ir.IntType(mask.type.count))).cast(INT)

    def count(self, mask: Value) -> Value:
        return self.math("ctpop", self.bits(mask))

    def load_scalar(self, pointer: Value) -> Value:
        return pointer.wrap(self._access(self.builder.load(pointer.ir, align=1), pointer))

    def load(self, pointer: Value, mask: Value | None = None, lanes: int = 0) -> Value:
        """A vector. With a mask, the other lanes are zero and their memory is not touched."""
        kind = ir.VectorType(pointer.type.pointee, lanes or self.lanes)
        address = pointer.cast(kind.as_pointer())
        if mask is None:
            return pointer.wrap(self._access(self.builder.load(address.ir, align=1), pointer))
        name = f"llvm.masked.load.{_suffix(kind)}.p0"
        return self.call(name, kind, address, pointer.wrap(INT32(1)), mask, pointer.wrap(kind(None)))

    def store(self, pointer: Value, value: Value, mask: Value | None = None) -> None:
        value = value.cast(pointer.type.pointee)
        address = pointer.cast(value.type.as_pointer())
        if mask is None:
            self._access(self.builder.store(value.ir, address.ir, align=1), pointer)
        else:
            name = f"llvm.masked.store.{_suffix(value.type)}.p0"
            self.call(name, ir.VoidType(), value, address, pointer.wrap(INT32(1)), mask)

    def _access(self, instruction: ir.Instruction, pointer: Value) -> ir.Instruction:
        return tag_access(instruction, "numbers") if pointer.type.pointee in (SINGLE, DOUBLE) else instruction

    def prefetch(self, pointer: Value) -> None:
        """For reading, into every level of cache."""
        options = (pointer.wrap(INT32(option)) for option in (0, 3, 1))
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer.cast(BYTE.as_pointer()), *options)

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        """Call an LLVM intrinsic or a C function."""
        shape = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, shape, name)
        return Value(self.builder, self.builder.call(function, [argument.ir for argument in arguments]))

    def math(self, name: str, x: Value, *others: Any) -> Value:
        return self.call(f"llvm.{name}.{_suffix(x.type)}", x.type, x, *map(x.like, others))

    @contextlib.contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1, *, may_be_empty: bool = False) -> Iterator[Value]:
        """A `for` loop. Unless it may be empty, the body runs before the first test."""
        builder, index = self.builder, Variable(self.integer(start))
        body, end = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch((index.value < stop).ir, body, end) if may_be_empty else builder.branch(body)
        builder.position_at_end(body)
        yield index.value
        index.value += step.value if isinstance(step, Variable) else step
        builder.cbranch((index.value < stop).ir, body, end)
        builder.position_at_end(end)

    def when(self, condition: Value, likely: bool | None = None) -> Any:
        return self.builder.if_then(condition.ir, likely)

    def cases(self, selector: Value, options: Iterable[int]) -> Iterator[int]:
        """A switch: the caller's loop body is emitted once for each option. The last is the default."""
        builder, end = self.builder, self.builder.append_basic_block()
        blocks = {option: builder.append_basic_block() for option in options}
        *listed, default = blocks
        switch = builder.switch(selector.ir, blocks[default])
        for option in listed:
            switch.add_case(selector.type(option), blocks[option])
        for option, block in blocks.items():
            builder.position_at_end(block)
            yield option
            builder.branch(end)
        builder.position_at_end(end)


def _suffix(kind: ir.Type) -> str:
    lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return lanes + _element(kind).intrinsic_name
