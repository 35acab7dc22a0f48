"""Every module of Triton, where it is not installed. Kernels never run, so most names need only exist."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from dryfit.capture.pytorch.libraries.triton.launch import record
from dryfit.capture.pytorch.libraries.triton.reader import arguments_of

Choose = Callable[[dict[str, Any]], Any]


class _Name(type):
    """A class, so that it can be an annotation or a base. Its attributes are more names."""

    def __getattr__(cls, name: str) -> Any:
        return __getattr__(name)

    def __call__(cls, *args: Any, **_options: Any) -> Any:
        return args[0] if len(args) == 1 and callable(args[0]) else cls  # a decorator changes nothing


@functools.cache
def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return globals()[name] if name in __all__ else _Name(name, (), {})


@dataclass(frozen=True, eq=False)
class constexpr:
    value: Any

    def __eq__(self, other: object) -> bool:
        return bool(self.value == getattr(other, "value", other))

    def __hash__(self) -> int:
        return hash(self.value)

    def __index__(self) -> int:
        return int(self.value)

    def __class_getitem__(cls, _kind: Any) -> type:
        return cls


class Config:
    def __init__(self, kwargs: dict[str, Any], num_warps: int = 4, num_stages: int = 3, **options: Any) -> None:
        self.kwargs, self.num_warps, self.num_stages = kwargs, num_warps, num_stages
        self.pre_hook = options.get("pre_hook")


@dataclass
class TensorDescriptor:
    base: torch.Tensor
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor, block_shape: Sequence[int]) -> "TensorDescriptor":
        return cls(tensor, tensor.shape, tensor.stride(), block_shape)


@dataclass(frozen=True, eq=False)
class JITFunction:
    fn: Callable[..., Any]
    choices: tuple[tuple[str, Choose], ...] = ()
    """Arguments that decorators supply, outermost first."""

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, **options: Any) -> None:
            for name, choose in self.choices:
                options[name] = choose(arguments_of(self.fn, args, options))
            record(self.fn, grid, args, options)

        return launch


def jit(fn: Callable[..., Any] | None = None, **_options: Any) -> Any:
    return JITFunction(fn) if fn else JITFunction


def heuristics(values: dict[str, Choose]) -> Callable[[JITFunction], JITFunction]:
    return lambda kernel: JITFunction(kernel.fn, (*values.items(), *kernel.choices))


def autotune(configs: list[Config], *_args: Any, **_options: Any) -> Callable[[JITFunction], JITFunction]:
    settings = next((config.kwargs for config in configs), {})
    return heuristics({name: lambda _arguments, name=name: settings[name] for name in settings})  # type: ignore[misc]


def cdiv(top: int, bottom: int) -> int:
    return -(-top // bottom)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


class Driver:
    """Answers as an H100's does. Kernels ask only in order to tune themselves."""

    @property
    def utils(self) -> "Driver":
        return self

    def get_current_target(self) -> Any:
        return SimpleNamespace(backend="cuda", arch=90, warp_size=32)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def get_current_device(self) -> int:
        return 0

    def get_device_properties(self, _device: Any) -> dict[str, int]:
        return {"multiprocessor_count": 132, "max_num_regs": 1 << 16, "max_shared_mem": 227 << 10, "warpSize": 32}


driver = SimpleNamespace(active=Driver())
__all__ = [
    "Config",
    "JITFunction",
    "TensorDescriptor",
    "autotune",
    "cdiv",
    "constexpr",
    "driver",
    "heuristics",
    "jit",
    "next_power_of_2",
]
