import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import astuple, replace
from workloads import Trace, loader, mlp_job, workload_of

from dryfit.hardware.resolve import resolve
from dryfit.predict.edits.allocator import expandable_segments
from dryfit.predict.estimate import estimate
from dryfit.predict.memory import GPU_MARGIN
from dryfit.records.workload import EMPTY_CACHE, AllocatorSettings

MIB, GIB = 1 << 20, 1 << 30


def on(workload, name, **options):
    return estimate(workload, workload.captures[0], resolve(name)[0], **options)


def job_of(*sizes, keep, **phase):
    trace = Trace()
    for size in sizes:
        tensor = trace.op("aten.zeros", {}, trace.tensor(size // 4))
        if not keep:
            trace.free(tensor)
    trace.end_span()
    return workload_of(trace.graph(), **phase)


def test_a_gpu_rounds_to_blocks_and_a_cpu_does_not():
    job = job_of(4, 516, keep=True)
    assert on(job, "h100").peak_allocated_bytes == 512 + 1024
    assert on(job, "aws:c7i.4xlarge").peak_allocated_bytes == 520


@pytest.mark.parametrize(
    ("gpu", "workspace"),
    [("a100-sxm-80gb", 8_519_680), ("h100", 32 * MIB), ("mi250", 108 * MIB), ("mi300x", 204 * MIB)],
)
def test_training_holds_a_cublas_workspace_for_each_direction(gpu, workspace):
    job = mlp_job()
    tensors = on(job, "aws:c7i.4xlarge").peak_allocated_bytes
    assert on(job, gpu).peak_allocated_bytes == tensors + 2 * workspace


def test_a_crowded_gpu_frees_its_cache_where_a_roomy_one_keeps_it():
    job = job_of(6 * GIB, 7 * GIB, 8 * GIB, keep=False)
    assert on(job, "h100").peak_reserved_bytes == 21 * GIB
    assert on(job, "t4").needed_bytes < resolve("t4")[0].gpu.memory_bytes


def test_fragmentation_can_stop_a_job_that_expandable_segments_would_save():
    trace = Trace()
    trace.free(trace.op("aten.zeros", {}, trace.tensor(8 * GIB // 4)))
    trace.op("aten.zeros", {}, trace.tensor(MIB))
    trace.op("aten.zeros", {}, trace.tensor(9 * GIB // 4))
    trace.end_span()
    job = workload_of(trace.graph())
    assert on(job, "t4").peak_allocated_bytes < resolve("t4")[0].gpu.memory_bytes < on(job, "t4").needed_bytes
    edit = expandable_segments(job.captures[0].phases[0])
    assert on(workload_of(trace.graph(), allocator=edit.phase.allocator), "t4").needed_bytes < 10 * GIB
    assert not edit.change.changes_numerics
    assert expandable_segments(edit.phase) is None


def test_a_process_held_to_a_share_of_the_gpu_does_not_fit_beyond_it():
    half, room = AllocatorSettings(per_process_memory_fraction=0.5), resolve("h100")[0].gpu.memory_bytes
    assert on(job_of(20 * GIB, 30 * GIB, keep=False, allocator=half), "h100").peak_reserved_bytes == 30 * GIB
    assert on(job_of(20 * GIB, 30 * GIB, keep=True, allocator=half), "h100").needed_bytes > room


def test_emptying_the_cache_keeps_the_reserve_down():
    trace = Trace()
    for size in (GIB, 2 * GIB):
        trace.free(trace.op("aten.zeros", {}, trace.tensor(size // 4)))
        trace.op(EMPTY_CACHE, {}, kind="view", syncs=True)
    trace.end_span()
    assert on(workload_of(trace.graph()), "h100").peak_reserved_bytes == 2 * GIB


def convolution_job(batch, dtype="float16", window=3, **phase):
    trace = Trace()
    trace.free(trace.op("aten.zeros", {}, trace.tensor(MIB * 16)))
    inputs = {"input": trace.tensor(batch, 64, 256, 256, dtype=dtype)}
    inputs["weight"] = trace.tensor(64, 64, window, window, dtype=dtype)
    settings = {"stride": [1, 1], "padding": [1, 1], "dilation": [1, 1], "groups": 1}
    trace.op("aten.convolution", inputs, trace.tensor(batch, 64, 256, 256, dtype=dtype), **settings)
    trace.end_span()
    return workload_of(trace.graph(), **phase)


def test_tensor_cores_take_a_workspace_to_change_a_convolution_s_layout():
    def gib(job, gpu):
        return round(on(job, gpu).peak_allocated_bytes / GIB)

    assert gib(convolution_job(128), "t4") == 4
    assert gib(convolution_job(128, window=1), "t4") == 2
    assert [gib(convolution_job(64, "float32"), gpu) for gpu in ("t4", "l4")] == [2, 4]
    assert gib(convolution_job(64, "float32", tf32_convolution=False), "l4") == 2


def test_a_convolution_does_without_a_workspace_that_there_is_no_room_for():
    job = convolution_job(640)
    assert on(job, "h100").peak_allocated_bytes > 20 * GIB
    assert on(job, "t4").needed_bytes < resolve("t4")[0].gpu.memory_bytes * (1 - GPU_MARGIN)


def test_autotuning_empties_the_cache():
    plain, tuned = (on(convolution_job(128, cudnn_benchmark=tunes), "t4") for tunes in (False, True))
    assert plain.peak_reserved_bytes - tuned.peak_reserved_bytes == 64 * MIB


def test_the_backward_pass_of_an_embedding_takes_what_liger_measured():
    """Liger-Kernel ead96b61, BSD-2-Clause: 32 x 512 tokens of width 768 on an A100, in MiB by the table's rows.

    Its benchmark keeps four more tables' worth of memory and a constant amount besides, so differences are compared.
    """
    measured = {2048: 12371.4, 8192: 12461.5, 32768: 12773.7, 131072: 13925.7}

    def beyond_the_tables(rows):
        trace = Trace()
        inputs = {"grad_output": trace.tensor(32, 512, 768), "indices": trace.tensor(32, 512, dtype="int64")}
        trace.op("aten.embedding_dense_backward", inputs, trace.tensor(rows, 768))
        trace.end_span()
        predicted = on(workload_of(trace.graph()), "a100-sxm-80gb").peak_allocated_bytes + 3 * rows * 768 * 4
        return measured[rows] - predicted / MIB

    constant = list(map(beyond_the_tables, measured))
    assert max(constant) - min(constant) < 2


def test_a_tpu_has_no_context_and_no_cache():
    result = on(job_of(GIB, 2 * GIB, keep=False), "tpu-v5e")
    assert result.peak_allocated_bytes == 2 * GIB
    assert result.needed_bytes == pytest.approx(2.2 * GIB)


@pytest.mark.parametrize("machine", ["h100", "mi300x", "tpu-v5e", "aws:c7i.4xlarge"])
def test_the_parts_add_up_to_the_peak(machine):
    result = on(mlp_job(), machine)
    assert result.peak_parts.weights_bytes == result.peak_parts.gradients_bytes == 16 * MIB
    assert sum(astuple(result.peak_parts)) == result.peak_allocated_bytes


def test_a_span_that_never_repeats_counts_for_memory_but_not_time():
    trace = Trace()
    trace.free(trace.relu(trace.tensor(10)))
    trace.end_span("step", 1)
    short = workload_of(trace.graph())
    trace.relu(trace.tensor(GIB))
    trace.end_span("step", 0)
    with_longest = workload_of(trace.graph())
    assert on(with_longest, "h100").step_seconds == on(short, "h100").step_seconds
    assert on(with_longest, "h100").peak_allocated_bytes > 8 * GIB


def test_a_buffer_that_no_op_lives_to_see_takes_no_memory():
    trace = Trace()
    trace.op("aten.zeros", {}, trace.tensor(128))
    trace.end_span()
    trace.tensor(GIB)
    assert on(workload_of(trace.graph()), "h100").peak_allocated_bytes == 512


def test_host_buffers_stay_off_the_gpu():
    trace = Trace()
    trace.op("aten.zeros", {}, trace.tensor(GIB, on_host=True))
    trace.end_span()
    job = workload_of(trace.graph())
    assert on(job, "h100").peak_allocated_bytes == 0
    assert on(job, "h100").host_bytes > 4 * GIB
    assert on(job, "aws:c7i.4xlarge").peak_allocated_bytes == 4 * GIB


def test_workers_hold_their_prefetched_batches():
    job = mlp_job(loader=loader(batch_bytes=GIB, prefetch_batches=2))
    assert on(job, "h100", workers=4).host_bytes - on(job, "h100").host_bytes > 8 * GIB


@given(st.lists(st.integers(4, 3 * GIB), min_size=1, max_size=12), st.booleans(), st.integers(2, 30), st.booleans())
def test_needed_covers_reserved_covers_allocated(sizes, keep, memory_gib, expandable):
    machine = resolve("l4")[0]
    machine = replace(machine, gpu=replace(machine.gpu, memory_mib=memory_gib << 10))
    job = job_of(*sizes, keep=keep, allocator=AllocatorSettings(expandable))
    result = estimate(job, job.captures[0], machine)
    live = sum(sizes) if keep else max(sizes)
    assert live - 4 * len(sizes) <= result.peak_allocated_bytes <= result.peak_reserved_bytes < result.needed_bytes
