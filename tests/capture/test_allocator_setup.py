import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dryfit.capture.pytorch.allocator_options import blas_workspace_kib, options_in, with_options
from dryfit.records.workload import AllocatorSettings

TRAIN = """
    model = nn.Linear(8, 8).cuda()
    {late}
    for _ in range(100):
        model(torch.ones(4, 8).cuda()).sum().backward()
        torch.cuda.empty_cache()
"""
OPTIONS = [
    "",
    "expandable_segments:True",
    " expandable_segments : False, max_split_size_mb:128\r\n",
    "garbage_collection_threshold:0.6,max_split_size_mb:512,",
    "roundup_power2_divisions:[256:1,512:2,1024:4,>:8],expandable_segments:True",
    "expandable_segments:true",
    "expandable_segments=True",
    "max_split_size_mb:10",
    "max_split_size_mb:lots",
    "roundup_power2_divisions:3",
    "roundup_power2_divisions:[100:2]",
]


def read(text):
    try:
        return with_options(AllocatorSettings(), text)
    except ValueError:
        return None


def test_options_are_refused_where_torch_refuses_them(real):
    accepted = real(f"""
        def accepts(text):
            try:
                torch.cuda.memory._set_allocator_settings(text)
            except Exception:
                return False
            return True

        result = list(map(accepts, {OPTIONS!r})) if hasattr(torch._C, "_accelerator_setAllocatorSettings") else None
    """)
    if accepted is None:
        pytest.skip("this torch reads its allocator's options only on a GPU")
    assert [read(text) is not None for text in OPTIONS] == accepted


def test_options_are_read():
    assert read(OPTIONS[2]) == AllocatorSettings(max_split_size_mb=128)
    assert read(OPTIONS[4]).roundup_power2_divisions == (1,) * 9 + (2, 4) + (8,) * 5
    assert read("backend:cudaMallocAsync").expandable_segments
    assert options_in({"PYTORCH_ALLOC_CONF": "new", "PYTORCH_CUDA_ALLOC_CONF": "old"}) == "old"
    assert blas_workspace_kib({"CUBLAS_WORKSPACE_CONFIG": ":4096:2:16:8"}) == 8320


@settings(derandomize=True)
@given(st.lists(st.sampled_from([*AllocatorSettings.__struct_fields__, *":::,[]>", "True", "0", "64", "-1", "nan"])))
def test_any_text_is_read_or_refused(words):
    found = read("".join(words))
    assert found is None or 0 < found.per_process_memory_fraction <= 1


def test_a_script_can_set_the_allocator_up_and_empty_its_cache(dry):
    seen = dry(
        """
        import os
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.cuda.set_per_process_memory_fraction(0.5)
        """,
        TRAIN.format(late=""),
    )
    assert seen.phase.allocator == AllocatorSettings(True, per_process_memory_fraction=0.5, blas_workspace_kib=32768)
    assert seen.counts("step")["dryfit.empty_cache"] == 100


def test_the_environment_counts_as_it_was_when_the_gpu_was_first_used(dry, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:128")
    seen = dry(TRAIN.format(late="import os; os.environ['PYTORCH_CUDA_ALLOC_CONF'] = 'expandable_segments:True'"))
    assert seen.phase.allocator == AllocatorSettings(max_split_size_mb=128)
    assert any("too late" in guess for guess in seen.capture.guesses)


def test_options_that_torch_would_refuse_are_named(dry, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:true")
    seen = dry(TRAIN.format(late=""))
    assert seen.phase.allocator == AllocatorSettings()
    assert any("must be True or False" in guess for guess in seen.capture.guesses)
