"""Let scripts read, print, copy and pickle stand-ins as they would real tensors."""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch

from dryfit.capture.pytorch import checkpoints
from dryfit.capture.pytorch.blocks import backstage, block_of, storage_of, thread
from dryfit.capture.pytorch.transfers import Transfers, mark_pinned
from dryfit.instrument.host_clock import HostClock
from dryfit.script.patching import wrap, wrap_on_import

Tensor = torch.Tensor

_READERS = (
    "item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__complex__", "__index__",
    "__format__", "__repr__",
)  # fmt: skip
# Far apart, so that code which compares address ranges sees no overlap between buffers.
_ADDRESS_SPACING = 1 << 40


def install(transfers: Transfers, clock: HostClock) -> None:
    def reader(name: str) -> Callable[..., Any]:
        method = getattr(Tensor, name)

        def read(self: Tensor, *args: Any, **kwargs: Any) -> Any:
            if thread.truthful or block_of(self) is None:
                return method(self, *args, **kwargs)
            if name in ("numpy", "__array__") and not kwargs.get("force"):
                _refuse_as_torch_would(self)
            started = time.thread_time()
            values = transfers.read(self, name)
            with backstage():
                result = method(values.clone(), *args, **kwargs)
            clock.discount(time.thread_time() - started)
            return result

        return read

    def as_float(convert: Callable[..., Tensor], tensor: Tensor, **options: Any) -> Tensor:
        result = convert(tensor, **options)
        if result is tensor and not thread.truthful and (block := block_of(tensor)):
            transfers.note_float(tensor, block)
        return result

    def as_adapter_type(convert: Callable[..., Tensor], layer: Any, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        casts = dtype == torch.float32 and getattr(layer, "cast_input_dtype_enabled", True) and tensor is not None
        return tensor.float() if casts else convert(layer, tensor, dtype)

    def pin(pinned: Callable[..., Tensor], tensor: Tensor, *args: Any, **options: Any) -> Tensor:
        mark_pinned(tensor)
        return pinned(tensor, *args, **options)

    for name in _READERS:
        setattr(Tensor, name, reader(name))
    wrap(Tensor, "float", as_float)
    wrap_on_import("peft.tuners.tuners_utils:BaseTunerLayer._cast_input_dtype", as_adapter_type)
    wrap(Tensor, "pin_memory", pin)
    _for_stand_ins("data_ptr", _address)
    _for_stand_ins("__deepcopy__", _deep_copy)
    _for_stand_ins("_reduce_ex_internal", checkpoints.reduce)
    storage_address = torch.UntypedStorage.data_ptr
    torch.UntypedStorage.data_ptr = lambda self: _storage_address(self) or storage_address(self)  # type: ignore[method-assign]


def _refuse_as_torch_would(tensor: Tensor) -> None:
    if tensor.is_cuda:
        raise TypeError("numpy cannot read a tensor on the GPU. Call .cpu() on it first.")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("numpy cannot read a tensor that requires grad. Call .detach() on it first.")


def _for_stand_ins(name: str, replacement: Callable[..., Any]) -> None:
    method = getattr(Tensor, name)

    def choose(self: Tensor, *args: Any) -> Any:
        return (method if thread.truthful or block_of(self) is None else replacement)(self, *args)

    setattr(Tensor, name, choose)


def _storage_address(storage: Any) -> int:
    block = storage.__dict__.get("block")
    return (block.buffer + 1) * _ADDRESS_SPACING if block else 0


def _address(tensor: Tensor) -> int:
    return _storage_address(storage_of(tensor)) + int(tensor.storage_offset()) * tensor.element_size()


def _deep_copy(tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    duplicate = memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    duplicate.__dict__ = copy.deepcopy(tensor.__dict__, memo)
    return duplicate
