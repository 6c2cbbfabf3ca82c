"""A small vocabulary of vector instructions, for writing Numba intrinsics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
VECTOR_BYTES = 64 if "+avx512f" in _FEATURES else 32
# Without these, LLVM converts float16 by a library call that the JIT cannot link.
CONVERTS_FLOAT16 = "+f16c" in _FEATURES or "+neon" in _FEATURES

# Numba has no half types, so such rows travel as 16-bit integers.
FLOAT16, BFLOAT16 = types.uint16, types.int16

I32, I64 = ir.IntType(32), ir.IntType(64)


class Array:
    """A Numba array inside an intrinsic."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        self.builder, self.dtype = builder, kind.dtype
        self.element = context.get_data_type(kind.dtype)
        struct = context.make_array(kind)(context, builder, value)
        self.data = struct.data
        self.shape = cgutils.unpack_tuple(builder, struct.shape)
        self.strides = cgutils.unpack_tuple(builder, struct.strides)

    def address(self, *index: Any) -> Any:
        """A pointer to the element or row at `index`."""
        offset = I64(0)
        for place, stride in zip(index, self.strides, strict=False):
            offset = self.builder.add(offset, self.builder.mul(place, stride))
        return cgutils.pointer_add(self.builder, self.data, offset)

    def index_at(self, place: Any) -> Any:
        """The whole number at `place`, as int64."""
        return self.builder.sext(self.builder.load(self.address(place)), I64)

    def row_at(self, order: "Array", place: Any) -> Any:
        """A pointer to the row that is visited at `place`."""
        return self.address(order.index_at(place))


class Vectors:
    """Emits arithmetic on vectors of `dtype`, float32 or float64."""

    def __init__(self, builder: Any, dtype: Any) -> None:
        self.builder, self.dtype = builder, dtype
        self.lanes = VECTOR_BYTES * 8 // dtype.bitwidth
        self.element = ir.FloatType() if dtype == types.float32 else ir.DoubleType()
        self.type = ir.VectorType(self.element, self.lanes)
        self.zero = self.type(None)

    def splat(self, value: Any) -> Any:
        first = self.builder.insert_element(
            ir.VectorType(value.type, self.lanes)(None), value, I32(0)
        )
        return self.shuffle(first, first, [0] * self.lanes)

    def shuffle(self, a: Any, b: Any, picks: Sequence[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(I32, len(picks))(list(picks)))

    def lanes_where(self, comparison: str, number: Any) -> Any:
        """A mask of the lanes whose position compares so with `number`."""
        lanes = ir.VectorType(I32, self.lanes)(list(range(self.lanes)))
        return self.builder.icmp_signed(
            comparison, lanes, self.splat(self.builder.trunc(number, I32))
        )

    def load(self, array: Array, row: Any, offset: Any, mask: Any = None) -> Any:
        """The vector at `row[offset:]` in this dtype, with zeros in the masked lanes."""
        builder, stored = self.builder, ir.VectorType(array.element, self.lanes)
        pointer = builder.bitcast(builder.gep(row, [offset]), stored.as_pointer())
        if mask is None:
            vector = builder.load(pointer, align=1)
        else:
            name = f"llvm.masked.load.{self._suffix(array.element)}.p0"
            vector = call(builder, name, stored, pointer, I32(1), mask, stored(None))
        if array.dtype == self.dtype:
            return vector
        if array.dtype == types.uint8:
            return builder.uitofp(vector, self.type)
        if array.dtype == BFLOAT16:
            words = builder.zext(vector, ir.VectorType(I32, self.lanes))
            words = builder.shl(words, self.splat(I32(16)))
            vector = builder.bitcast(words, ir.VectorType(ir.FloatType(), self.lanes))
        elif array.dtype == FLOAT16:
            vector = builder.bitcast(vector, ir.VectorType(ir.HalfType(), self.lanes))
        convert = builder.fptrunc if array.dtype == types.float64 else builder.fpext
        return convert(vector, self.type)

    def store(self, vector: Any, row: Any, offset: Any, mask: Any = None) -> None:
        pointer = self.builder.bitcast(self.builder.gep(row, [offset]), vector.type.as_pointer())
        if mask is None:
            self.builder.store(vector, pointer, align=1)
        else:
            name = f"llvm.masked.store.{self._suffix(self.element)}.p0"
            call(self.builder, name, ir.VoidType(), vector, pointer, I32(1), mask)

    def multiply_add(self, a: Any, b: Any, total: Any) -> Any:
        """a·b + total, on vectors or scalars."""
        suffix = self._suffix(self.element) if a.type == self.type else self.element.intrinsic_name
        return call(self.builder, f"llvm.fmuladd.{suffix}", a.type, a, b, total)

    def larger(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)

    def smaller(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered("<", a, b), a, b)

    def sum_each(self, vectors: list[Any], add: Any = None) -> list[Any]:
        """The sum of each vector's lanes, always by adding the upper half to the lower.

        Vectors are folded in pairs, so that every addition does a whole vector's work.
        """
        count, width, add = len(vectors), self.lanes, add or self.builder.fadd
        while width > 1:
            width //= 2
            lower = [lane for lane in range(2 * self.lanes) if lane // width % 2 == 0]
            upper = [lane + width for lane in lower]
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [add(self.shuffle(a, b, lower), self.shuffle(a, b, upper)) for a, b in pairs]
        places = (divmod(index, self.lanes) for index in range(count))
        return [self.builder.extract_element(vectors[which], I32(lane)) for which, lane in places]

    def sweep(self, length: Any) -> Iterator[tuple[Any, Any]]:
        """Yields (offset, mask) twice: inside a loop on whole vectors, then for the remainder."""
        rest = self.builder.and_(length, I64(self.lanes - 1))
        whole = self.builder.sub(length, rest)
        with loop(self.builder, I64(0), whole, self.lanes) as offset:
            yield offset, None
        with self.builder.if_then(self.builder.icmp_signed("!=", rest, I64(0))):
            yield whole, self.lanes_where("<", rest)

    def _suffix(self, element: Any) -> str:
        return f"v{self.lanes}{element.intrinsic_name}"


@contextmanager
def loop(builder: Any, start: Any, stop: Any, stride: int = 1) -> Iterator[Any]:
    """A counted loop. LLVM's unrolling costs short rows more than it saves long ones."""
    body, end = builder.append_basic_block("body"), builder.append_basic_block("end")
    counter = cgutils.alloca_once_value(builder, start)
    builder.cbranch(builder.icmp_signed("<", start, stop), body, end)
    builder.position_at_end(body)
    index = builder.load(counter)
    yield index
    following = builder.add(index, I64(stride))
    builder.store(following, counter)
    repeat = builder.cbranch(builder.icmp_signed("<", following, stop), body, end)
    hints = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
    hints.operands = hints, builder.module.add_metadata(["llvm.loop.unroll.disable"])
    repeat.set_metadata("llvm.loop", hints)
    builder.position_at_end(end)


def later_place(builder: Any, order: Array, place: Any, distance: int) -> Any:
    """`place + distance`, or the last place in `order` if that is past its end."""
    later, last = builder.add(place, I64(distance)), builder.sub(order.shape[0], I64(1))
    return builder.select(builder.icmp_signed("<", later, last), later, last)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    pointer = builder.bitcast(pointer, cgutils.voidptr_t)
    read, to_level_two, data = I32(0), I32(2), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, read, to_level_two, data)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def emitted(result: Any = types.none) -> Callable[[Callable[..., Any]], Any]:
    """Turns `emit(builder, *arguments)` into an intrinsic that takes those arguments.

    Arrays arrive as `Array`, also in tuples. A `result` of `None` is the first array's dtype.
    """

    def as_intrinsic(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def wrapped(kind: Any, value: Any) -> Any:
                if isinstance(kind, types.Array):
                    return Array(context, builder, kind, value)
                if not isinstance(kind, types.BaseTuple):
                    return value
                parts = list(map(wrapped, kind, cgutils.unpack_tuple(builder, value)))
                return kind.instance_class(*parts) if hasattr(kind, "fields") else parts

            return emit(builder, *wrapped(signature.args[0], values[0]))

        def typed(_: Any, *kinds: Any) -> Any:
            return (result or kinds[0].dtype)(types.StarArgTuple.from_types(kinds)), generate

        return intrinsic(typed)

    return as_intrinsic


@emitted()
def prefetch(builder: Any, array: Array, index: Any) -> None:
    """Request `array[index]`. An index out of range is harmless."""
    emit_prefetch(builder, array.address(index))
