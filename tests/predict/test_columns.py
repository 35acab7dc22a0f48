"""The arrays say what the records do."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from dryfit.predict.columns import BufferColumns, OpColumns, buffer_columns
from dryfit.records.graph import Buffer, Op

small = st.integers(0, 9)
operands = st.lists(st.integers(-1, 9), max_size=4).map(tuple)
kinds = st.sampled_from(["weight", "activation", "temporary"])


@given(st.lists(st.builds(Op, small, small, operands, operands)))
def test_every_operand_is_a_use_of_its_op(ops):
    columns = OpColumns(ops)
    uses = [(position, buffer) for position, op in enumerate(ops) for buffer in op.inputs + op.outputs]
    assert list(zip(columns.user, columns.used, strict=True)) == uses
    assert columns.of_calls(call == 3 for call in range(10)).tolist() == [op.call == 3 for op in ops]
    assert columns.of_scopes(scope == 3 for scope in range(10)).tolist() == [op.scope == 3 for op in ops]


@given(st.lists(st.builds(Buffer, st.integers(0, 2**60), small, small, kinds, st.booleans())))
def test_resized_buffers_keep_columns_that_match_them(buffers):
    old = BufferColumns(buffers)
    resized = old.with_sizes(old.size_bytes // 2)
    assert list(resized) == [replace(each, size_bytes=each.size_bytes // 2) for each in buffers]
    kept, read_back = buffer_columns(resized), BufferColumns(resized)
    for field in Buffer.__struct_fields__:
        assert np.array_equal(getattr(kept, field), getattr(read_back, field))
