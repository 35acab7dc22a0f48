"""Keep bitsandbytes from its native CUDA code, and let it load checkpoints that were never read."""

import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dryfit.capture.pytorch.blocks import block_of
from dryfit.capture.pytorch.libraries.device import device
from dryfit.capture.pytorch.libraries.launches import mark_managed
from dryfit.script.patching import wrap

_PACKED_STATE = "quant_state.bitsandbytes__"
_NESTED_BLOCK = 256


def skip_cuda(specifications: ModuleType) -> None:
    wrap(specifications, "get_cuda_specs", lambda _original: None)
    sys.modules["bitsandbytes.backends.cuda.ops"] = ModuleType("bitsandbytes.backends.cuda.ops")


def replace_native_calls(functional: ModuleType) -> None:
    def get_paged(_original: Any, *shape: int, dtype: torch.dtype = torch.float32, **_options: Any) -> Tensor:
        device.guesses.add(
            "paged optimizer state counts as GPU memory, though it could spill to the host and run slowly"
        )
        state = torch.empty(shape, dtype=dtype, device="cuda")
        mark_managed(state)
        vars(state).update(is_paged=True, page_deviceid=0)
        return state

    wrap(functional, "get_paged", get_paged)
    wrap(functional, "fill", lambda _original, tensor, value, **_options: tensor.fill_(value))
    wrap(functional, "prefetch_tensor", lambda *_, **__: None)
    # On this kind of CPU it would repack the weights, and download a kernel.
    wrap(functional, "has_avx512bf16", lambda _original: False)


def allow_unread_checkpoints(modules: ModuleType) -> None:
    def load(run: Callable[..., Any], data: Tensor, quantized_stats: Any, *args: Any, **options: Any) -> Any:
        packed = next((name for name in quantized_stats if _PACKED_STATE in name), None)
        if packed and block_of(quantized_stats[packed]) and (layer := options.get("module")) is not None:
            stored = {name.rpartition(".")[2]: value for name, value in quantized_stats.items() if name != packed}
            quantized_stats = stored | _settings(layer, stored) | {"quant_type": packed.rpartition("__")[2]}
        return run(data, quantized_stats, *args, **options)

    wrap(modules.Params4bit, "from_prequantized", load)


def _settings(layer: Any, stored: dict[str, Tensor]) -> dict[str, Any]:
    """What a 4-bit checkpoint keeps as JSON inside a tensor, worked out from the shapes around it."""
    shape = (layer.out_features, layer.in_features)
    settings = {
        "shape": shape,
        "blocksize": 2 ** round(math.log2(math.prod(shape) / stored["absmax"].numel())),
        "dtype": str(layer.compute_dtype or torch.float16).removeprefix("torch."),
    }
    nested = {"nested_blocksize": _NESTED_BLOCK, "nested_dtype": "float32", "nested_offset": 0.0}
    return settings | nested if "nested_absmax" in stored else settings
