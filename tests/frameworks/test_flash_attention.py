import importlib.util

import pytest
from dry_runs import H100, L4, T4
from hypothesis import given, settings
from hypothesis import strategies as st

from dryfit.capture.pytorch.libraries.masks import keys_per_query
from dryfit.errors import ScriptError

pytestmark = pytest.mark.skipif(importlib.util.find_spec("flash_attn") is not None, reason="flash-attn is installed")

FLASH = "_scaled_dot_product_flash_attention"
TRAIN = """
    model = nn.Linear(64, 3 * 4 * 32).to("cuda", torch.bfloat16)
    for step in range(10):
        qkv = model(torch.zeros(2, 128, 64, device="cuda", dtype=torch.bfloat16)).view(2, 128, 3, 4, 32)
        attend(qkv).sum().backward()
"""
REQUIRED = """
    from flash_attn import flash_attn_qkvpacked_func as attend
"""
OPTIONAL = """
    try:
        from flash_attn import flash_attn_qkvpacked_func as attend
    except ImportError:
        attend = {fallback}
"""


def visible(seen, name=FLASH):
    return [call.attributes.get("keys_per_query") for call in seen.calls(name)]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), min_size=1, max_size=3),
    st.booleans(),
    st.tuples(st.integers(-1, 9), st.integers(-1, 9)),
)
def test_keys_per_query_counts_what_the_mask_leaves(lengths, causal, window):
    back, ahead = (99 if side < 0 else side for side in window)
    pairs = sum(
        -back <= key - (query + keys - queries) <= (0 if causal else ahead)
        for queries, keys in lengths
        for query in range(queries)
        for key in range(keys)
    )
    queries, keys = zip(*lengths, strict=True)
    assert keys_per_query(queries, keys, causal, window) == pytest.approx(pairs / sum(queries), abs=0.006)


def test_every_form_of_attention_is_torchs_flash_kernel_with_its_mask(dry):
    seen = dry(
        """
        import flash_attn, flash_attn_interface
        from flash_attn.bert_padding import pad_input, unpad_input

        def attend(qkv):
            q, k, v = qkv.unbind(2)
            mask = torch.arange(128, device="cuda") < torch.tensor([[128], [32]], device="cuda")
            packed, indices, offsets, longest, _ = unpad_input(qkv, mask)
            ragged = flash_attn.flash_attn_varlen_qkvpacked_func(packed, offsets, longest)
            cache = q.new_zeros(2, 512, 4, 32)
            return (
                pad_input(ragged, indices, 2, 128)
                + flash_attn.flash_attn_func(q, k[:, :, :2], v[:, :, :2], causal=True, window_size=(15, 0))
                + flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:], 0.1)
                + flash_attn_interface.flash_attn_func(q, k, v, None, True)
                + flash_attn.flash_attn_with_kvcache(q[:, :1].detach(), cache, cache, cache_seqlens=40)
            )
        """,
        TRAIN,
    )
    ragged, windowed, dropping, third, decoding = seen.calls(FLASH)
    assert ragged.inputs[0].shape == (1, 4, 160, 32)
    assert visible(seen)[:3] == [(128**2 + 32**2) / 160, pytest.approx(16 - 120 / 128, abs=0.01), None]
    assert visible(seen, f"{FLASH}_backward") == visible(seen)[3::-1]
    assert windowed.inputs[1].shape == (2, 2, 128, 32)
    assert dropping.attributes["dropout_p"] == 0.1
    assert third.attributes["is_causal"] and third.attributes["cudnn_preferred"]
    assert decoding.inputs[1].shape == (2, 4, 40, 32)
    assert [seen.capture.validity.covers(gpu) for gpu in (H100, L4, T4)] == [True, True, False]
    assert seen.capture.differs_without_gpu
    assert any("flash-attn is not installed here" in guess for guess in seen.capture.guesses)


def test_rotary_norm_and_loss_are_one_kernel_each_way_and_never_copy_the_logits(dry):
    seen = dry("""
        from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb
        from flash_attn.losses.cross_entropy import CrossEntropyLoss
        from flash_attn.ops.triton.layer_norm import RMSNorm

        norm, rotary, head = nn.ModuleList([RMSNorm(96), RotaryEmbedding(32), nn.Linear(96, 8192)]).cuda().bfloat16()
        table = torch.ones(4096, 16, device="cuda")
        for step in range(10):
            x = torch.zeros(1, 4096, 96, device="cuda", dtype=torch.bfloat16, requires_grad=True)
            x, residual = norm(x, prenorm=True, residual_in_fp32=True)
            x, residual = norm(x, residual, prenorm=True)
            assert (x.dtype, residual.dtype) == (torch.bfloat16, torch.float32)
            x = apply_rotary_emb(rotary(x.view(1, 4096, 3, 1, 32)).view(1, 4096, 3, 32), table, table)
            labels = torch.zeros(4096, dtype=torch.long, device="cuda")
            CrossEntropyLoss(inplace_backward=True)(head(x.view(4096, 96)), labels).backward()
    """)
    assert seen.counts("step")["dryfit.custom_kernel"] == 10 * 2 * (2 + 3 + 1)
    assert 1 < seen.peak_bytes / (4096 * 8192 * 2) < 1.3


def test_a_script_with_a_fallback_takes_it_and_the_plan_says_so(dry):
    seen = dry(OPTIONAL.format(fallback="torch.sin"), TRAIN)
    assert not seen.calls(FLASH)
    assert any(guess.startswith("train.py:7 flash_attn is not installed") for guess in seen.capture.guesses)


def test_a_script_whose_fallback_fails_is_given_the_package(dry):
    assert dry(OPTIONAL.format(fallback="None"), TRAIN).counts()[FLASH] == 10


@pytest.mark.parametrize(
    ("gpu", "imports", "message"),
    [
        (T4, REQUIRED, r"FlashAttention needs a GPU of compute capability 8.0 or more \(train.py:11\)"),
        (None, REQUIRED, r"needs flash_attn \(train.py:6\), which runs only on a GPU"),
        (H100, "import flash_attn.modules.mha", "uses a part of flash_attn"),
    ],
)
def test_what_cannot_run_is_named(dry, gpu, imports, message):
    with pytest.raises(ScriptError, match=message):
        dry(imports, TRAIN, gpu=gpu)


def test_transformers_gets_flash_attention_with_its_window_and_padding(dry):
    pytest.importorskip("transformers")
    seen = dry("""
        from transformers import AutoModelForCausalLM, MistralConfig

        config = MistralConfig(
            hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1,
            vocab_size=99, sliding_window=2,
        )
        model = AutoModelForCausalLM.from_config(config, attn_implementation="flash_attention_2", dtype=torch.bfloat16)
        tokens = torch.ones(2, 12, dtype=torch.long).cuda()
        mask = torch.tensor([[1] * 12, [1] * 8 + [0] * 4]).cuda()
        model.cuda()(tokens, attention_mask=mask, labels=tokens).loss.backward()
    """)
    assert visible(seen) == visible(seen, f"{FLASH}_backward") == [(2 * 20 - 2) / 20]
