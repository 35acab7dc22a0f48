"""These run against the real Triton where torch brings it, and against the stand-in on a CPU build."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryfit.capture.pytorch.libraries.triton.language import trips
from dryfit.errors import ScriptError
from dryfit.predict.kernels.kernel import Family
from dryfit.predict.kernels.rules import modelled_kernels

KERNELS = """
    import triton
    import triton.language as tl
    from triton.tools.tensor_descriptor import TensorDescriptor

    DOUBLE: tl.constexpr = tl.constexpr(2)

    @triton.jit
    def put(address, value):
        tl.store(address, value)

    @triton.heuristics({"HAS_BIAS": lambda arguments: arguments["bias"] is not None})
    @triton.jit
    def scale(x, bias, unused, total, out, mode: tl.constexpr, HAS_BIAS: tl.constexpr, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        x += offsets
        value = tl.load(x)
        if HAS_BIAS:
            value += tl.load(bias + offsets)
        if mode != DOUBLE:
            tl.store(unused + offsets, value)
        if tl.program_id(0) == 0:
            tl.atomic_add(total, tl.sum(value, axis=0))
        put(out + offsets, value.to(out.dtype.element_ty))

    @triton.autotune([triton.Config({"TILE": size}, num_warps=4) for size in (64, 32)], key=["M"])
    @triton.jit
    def multiply(a, b, c, M, N, K, TILE: tl.constexpr):
        rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
        columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
        inner = tl.arange(0, 16)
        total = tl.zeros((TILE, TILE), dtype=tl.float32)
        for k in range(0, tl.cdiv(K, 16)):
            left = tl.load(a + rows[:, None] * K + inner[None, :])
            total = tl.dot(left, tl.load(b + inner[:, None] * N + columns[None, :]), total)
        tl.store(c + rows[:, None] * N + columns[None, :], total.to(tl.float16))

    @triton.jit
    def causal(q, k, out, N, BLOCK: tl.constexpr):
        queries = q.load([0, 0])
        keys = tl.make_block_ptr(base=k, shape=(N, 32), strides=(32, 1), offsets=(0, 0), block_shape=(BLOCK, 32))
        for start in tl.range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
            scores = tl.dot(queries, tl.trans(tl.load(keys)))
            keys = tl.advance(keys, (BLOCK, 0))
        tl.store(out + tl.arange(0, BLOCK), tl.max(scores, 1))

    @triton.jit
    def ragged(a, lengths):
        tile = tl.load(a + tl.arange(0, 16)[:, None] + tl.arange(0, 16)[None, :])
        for _ in range(tl.load(lengths)):
            tile = tl.dot(tile, tile)
        tl.store(a, tile)

    @torch.library.triton_op("mine::square", mutates_args={"a"})
    def square(a: torch.Tensor, lengths: torch.Tensor) -> None:
        torch.library.wrap_triton(ragged)[(1,)](a, lengths)

    def new(*shape):
        return torch.zeros(shape, dtype=torch.float16, device="cuda")

    model = nn.Linear(4, 4).cuda()
    for step in range(10):
        model(torch.zeros(4, device="cuda")).sum().backward()
        out = new(1024)
        scale[(triton.cdiv(1024, 256),)](new(1024), None, new(7), new(1), out, 2, BLOCK=triton.next_power_of_2(200))
        grid = lambda chosen: (256 // chosen["TILE"], 128 // chosen["TILE"])
        multiply[grid](new(256, 512), new(512, 128), new(256, 128), 256, 128, 512)
        causal[(8,)](TensorDescriptor.from_tensor(new(512, 32), [64, 32]), new(512, 32), new(512), 512, 64)
        square(new(16, 16), new(1))
    import torch._inductor.compile_fx  # which looks deep inside Triton
    assert out[0].item() != 0, "what a kernel overwrites is no longer known"
"""


def test_launches_are_read_from_their_source(dry):
    seen = dry(KERNELS)
    assert seen.counts()["dryfit.custom_kernel"] == 10 * 4
    calls = {call.attributes["kernel"]: call for call in seen.calls("dryfit.custom_kernel")}
    kernels = {name: modelled_kernels(call)[0] for name, call in calls.items()}

    tensors = [(each.name, each.shape) for each in calls["scale"].inputs]
    assert tensors == [("read", (1024,)), ("updated", (1,)), ("overwritten", (1024,))]
    assert (kernels["scale"].family, kernels["scale"].moved_bytes) == (Family.ELEMENTWISE, 2 * (1024 + 2 + 1024))
    assert (kernels["multiply"].family, kernels["multiply"].dtype) == (Family.MATMUL, "float16")
    assert kernels["multiply"].product[:3] == (256, 128, 512)
    assert kernels["causal"].flops == sum(range(1, 9)) * 2 * 64 * 64 * 32
    assert ["ragged" in guess for guess in seen.capture.guesses if "depend on data" in guess] == [True]


@settings(derandomize=True, deadline=None)
@given(st.integers(-20, 20), st.integers(-20, 20), st.integers(-5, 5).filter(bool))
def test_a_loop_is_read_once_at_its_middle(start, stop, step):
    count, counter = trips([start, stop, step])
    assert (count, count * counter.typical) == (len(range(start, stop, step)), sum(range(start, stop, step)))


def test_a_kernel_needs_a_gpu(dry):
    with pytest.raises(ScriptError, match=r"A Triton kernel runs only on a GPU \(train.py:\d+\)"):
        dry(KERNELS, gpu=None)
