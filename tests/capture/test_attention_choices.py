import pytest
from dry_runs import H100, L4, T4

from dryfit.errors import ScriptError
from dryfit.predict.kernels.rules import modelled_kernels
from dryfit.records.workload import GpuView

MI300X = GpuView("AMD Instinct MI300X", (9, 4), 192 << 30)
TPU = GpuView("TPU v5e", (8, 0), 16 << 30)
HEADS = """
    model = nn.Linear(8, 64).to("cuda", torch.bfloat16)

    def heads(tokens, width=64):
        return model(torch.zeros(1, 2, tokens, 8, device="cuda", dtype=torch.bfloat16)).repeat(1, 1, 1, width // 64)
"""


def attentions(seen, suffix="_attention"):
    """Each kernel's kind and attributes, by its number of queries."""
    calls = [call for call in seen.graph.calls if call.name.endswith(suffix)]
    return {call.inputs[0].shape[2]: (call.name.split("_")[4], call.attributes) for call in calls}


@pytest.mark.parametrize("gpu", [H100, MI300X])
def test_cudnn_is_marked_where_torch_prefers_it_and_recorded_where_it_is_forced(dry, gpu):
    seen = dry(
        HEADS,
        """
        from torch.nn.attention import SDPBackend, sdpa_kernel

        def attend(x, **options):
            F.scaled_dot_product_attention(x, x, x, **options).sum().backward()

        attend(heads(16))
        attend(heads(24), attn_mask=torch.ones(24, 24, dtype=torch.bool, device="cuda"))
        attend(heads(32, width=192))
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            attend(heads(40))
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            attend(heads(48))
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION], set_priority=True):
            attend(heads(56))
        torch.use_deterministic_algorithms(True)
        attend(heads(64))
        """,
        gpu=gpu,
    )
    for suffix in ("_attention", "_attention_backward"):
        found = {size: (kind, "cudnn_preferred" in more) for size, (kind, more) in attentions(seen, suffix).items()}
        assert found == {
            16: ("flash", True),
            24: ("efficient", True),
            32: ("flash", False),
            40: ("flash", False),
            48: ("cudnn", False),
            56: ("efficient", False),
            64: ("flash", False),
        }
    assert [seen.capture.validity.covers(each) for each in (gpu, H100, L4, T4)] == [True, True, True, False]


@pytest.mark.parametrize(("gpu", "kernels"), [(H100, 1), (MI300X, 0)])
def test_gpus_share_no_capture_where_only_cudnn_would_fuse(dry, gpu, kernels):
    script = """
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
        F.scaled_dot_product_attention(heads(16), heads(16), heads(16)).sum().backward()
    """
    seen = dry(HEADS, script, gpu=gpu)
    assert len(seen.calls("_scaled_dot_product_cudnn_attention_backward")) == kernels
    assert [seen.capture.validity.covers(each) for each in (H100, L4)] == [gpu is H100, False]


def test_flex_varlen_and_xformers_attention_pass_on_their_masks(dry):
    seen = dry(
        HEADS,
        """
        import xformers.ops as xops
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention
        from torch.nn.attention.varlen import varlen_attn

        documents = torch.arange(4096, device="cuda") // 512
        mask = create_block_mask(lambda b, h, q, k: documents[q] == documents[k], None, None, 4096, 4096)
        x = heads(4096)
        torch.compile(flex_attention)(x, x, x, block_mask=mask).sum().backward()
        x = heads(128)
        flex_attention(x, x, x).sum().backward()
        x = heads(48).transpose(1, 2)
        xops.memory_efficient_attention(x, x, x, xops.fmha.BlockDiagonalMask.from_seqlens([24, 24])).sum().backward()
        x, offsets = heads(40)[0].transpose(0, 1), torch.tensor([0, 10, 40], dtype=torch.int32, device="cuda")
        varlen_attn(x, x, x, offsets, offsets, 30, 30).sum().backward()
        x = heads(16)[0]
        assert xops.memory_efficient_attention(x, x, x, attn_bias=xops.LowerTriangularMask()).shape == x.shape
        """,
        gpu=TPU,
    )
    found = attentions(seen)
    assert found.keys() == {4096, 48, 40, 16}
    assert found[4096][1]["keys_per_query"] == pytest.approx(512, rel=0.05)
    assert found[48][1]["keys_per_query"] == 24
    assert found[40][1]["keys_per_query"] == (10**2 + 30**2) / 40
    assert found[16][1]["is_causal"]
    assert seen.calls("_softmax")[0].outputs[0].shape == (1, 2, 128, 128)


def test_fp8_products_inside_a_custom_op_are_costed_in_fp8_and_need_ada(dry):
    script = """
        @torch.library.custom_op("mine::gram", mutates_args=())
        def gram(x: torch.Tensor) -> torch.Tensor:
            x, scale = F.linear(x, x[:64]).to(torch.float8_e4m3fn), torch.ones((), device="cuda")
            return torch._scaled_mm(x, x.t(), scale, scale, out_dtype=torch.bfloat16)

        @torch.library.custom_op("mine::extension", mutates_args=())
        def extension(x: torch.Tensor) -> torch.Tensor:
            x.sin()
            raise RuntimeError("Expected a CUDA tensor")

        gram.register_autograd(lambda context, gradient: gradient[:, :64].cos())
        extension.register_fake(torch.empty_like)
        result = gram(heads(256)[0, 0])
        result.sum().backward()
        extension(result.detach())
    """
    seen = dry(HEADS, script)
    assert [seen.counts()[name] for name in ("linear", "cos", "sin", "mine.extension")] == [0, 1, 0, 1]
    (kernel,) = modelled_kernels(*seen.calls("_scaled_mm"))
    assert (kernel.dtype, kernel.flops) == ("float8_e4m3fn", 2 * 256 * 256 * 64)
    assert [seen.capture.validity.covers(gpu) for gpu in (H100, L4, T4)] == [True, True, False]


@pytest.mark.parametrize(
    ("module", "message"),
    [("transformer_engine.pytorch", "torchao's float8 training"), ("liger_kernel", "pip install liger-kernel")],
)
def test_a_missing_library_gets_advice(dry, module, message):
    with pytest.raises(ScriptError, match=message):
        dry(f"import {module}")
