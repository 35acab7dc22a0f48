"""Patch each library when the script imports it. The patches themselves are imported only then."""

import functools
import importlib
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from dryfit.capture.pytorch.libraries.device import device
from dryfit.capture.pytorch.libraries.packages import Packages
from dryfit.capture.pytorch.recording import Recording
from dryfit.script.patching import after_import, wrap, wrap_on_import

# Transformers' own names for flash-attn, and those of its builds on the Hub.
_FLASH_ATTENTION = re.compile(r"(?:flash_attention_|kernels-community/(?:vllm-)?flash-attn)([23]?)([@:].*)?")
_FIRST_WITH_FP8 = (8, 9)


def install(recording: Recording, packages: Packages, on_gpu: bool) -> None:
    device.abilities, device.guesses = recording.abilities if on_gpu else None, recording.guesses
    patches: dict[str, Callable[[ModuleType], object]] = {
        "bitsandbytes": lambda _: _part("bitsandbytes.weights").follow(recording.models),
        "bitsandbytes._ops": lambda module: _part("bitsandbytes.operators").install(module),
        "bitsandbytes.cuda_specs": lambda module: _part("bitsandbytes.loading").skip_cuda(module),
        "bitsandbytes.functional": lambda module: _part("bitsandbytes.loading").replace_native_calls(module),
        "bitsandbytes.nn.modules": lambda module: _part("bitsandbytes.loading").allow_unread_checkpoints(module),
        "torch.nn.attention.flex_attention": lambda module: _part("flex").install(
            module, recording.scopes, recording.director.trace
        ),
        "torch.nn.attention.varlen": lambda module: _part("varlen").install(module),
        "triton": lambda module: _part("triton.installed").install(module),
        "xformers.ops": lambda module: _part("xformers").install(module),
    }
    for name, patch in patches.items():
        after_import(name, patch)
    wrap(torch.library, "wrap_triton", lambda _trace, kernel: kernel)
    if on_gpu:
        chooser = "transformers.modeling_utils:PreTrainedModel._check_and_adjust_attn_implementation"
        wrap_on_import(chooser, functools.partial(_provide_attention, packages))
        for name in ("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm"):
            wrap(torch, name, _multiply_in_fp8)


def _part(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def _provide_attention(
    packages: Packages, choose: Callable[..., str], model: Any, attn_implementation: Any, *args: Any, **options: Any
) -> str:
    if asked := _FLASH_ATTENTION.fullmatch(str(attn_implementation)):
        attn_implementation = f"flash_attention_{asked[1] or 2}"
        if packages.require("flash_attn_interface" if asked[1] == "3" else "flash_attn"):
            _forget_what_is_installed(sys.modules["transformers.utils.import_utils"])
    return choose(model, attn_implementation, *args, **options)


def _forget_what_is_installed(probes: ModuleType) -> None:
    for name, probe in vars(probes).items():
        if ("flash_attn" in name or "distribution" in name) and hasattr(probe, "cache_clear"):
            probe.cache_clear()


def _multiply_in_fp8(multiply: Callable[..., Any], *args: Any, **options: Any) -> Any:
    device.require("A product in fp8", _FIRST_WITH_FP8)
    return multiply(*args, **options)
