"""Patch each library when the script imports it. The patches themselves are imported only then."""

import importlib
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from dryfit.capture.pytorch.libraries.device import device
from dryfit.capture.pytorch.libraries.packages import Packages
from dryfit.capture.pytorch.recording import Recording
from dryfit.script.patching import after_import, wrap_on_import

# The module that is patched, and the function here that does it.
_PATCHES: dict[str, str] = {}
# Transformers' own names for flash-attn, and those of its builds on the Hub.
_FLASH_ATTENTION = re.compile(r"flash_attention_[23]|kernels-community/(vllm-)?flash-attn[23]?([@:].*)?")


def install(recording: Recording, packages: Packages, on_gpu: bool) -> None:
    def choose_attention(
        choose: Callable[..., str], model: Any, attn_implementation: Any, *args: Any, **options: Any
    ) -> str:
        if on_gpu and _FLASH_ATTENTION.fullmatch(str(attn_implementation)):
            is_third = re.search(r"(attn|attention_)3", attn_implementation)
            attn_implementation = f"flash_attention_{3 if is_third else 2}"
            if packages.require("flash_attn_interface" if is_third else "flash_attn"):
                _forget_what_is_installed(sys.modules["transformers.utils.import_utils"])
        return choose(model, attn_implementation, *args, **options)

    def patcher(target: str) -> Callable[[ModuleType], None]:
        name, _, function = target.partition(":")
        return lambda module: getattr(importlib.import_module(f"{__package__}.{name}"), function)(module, recording)

    device.abilities, device.guesses = recording._abilities if on_gpu else None, recording.guesses
    wrap_on_import(
        "transformers.modeling_utils:PreTrainedModel._check_and_adjust_attn_implementation", choose_attention
    )
    for module, target in _PATCHES.items():
        after_import(module, patcher(target))


def _forget_what_is_installed(probes: ModuleType) -> None:
    for name, probe in vars(probes).items():
        if ("flash_attn" in name or "distribution" in name) and hasattr(probe, "cache_clear"):
            probe.cache_clear()
