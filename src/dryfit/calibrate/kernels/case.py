"""A case: one kernel, or a few that belong together, at one size and precision."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from dryfit.calibrate.readings import Precision
from dryfit.calibrate.timing import Work

LAYOUTS = {"channels-first": torch.contiguous_format, "channels-last": torch.channels_last}
_DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Target:
    """What cases are made for."""

    device: torch.device
    shrunk: bool

    def precisions(self, *wanted: Precision) -> list[Precision]:
        """Those that the device has units for. One without bf16 gets fp16 in its place."""
        instead: dict[Precision, Precision] = {}
        if self.device.type == "cpu":
            instead = {"tf32": "fp32", "fp16": "bf16"}
        elif torch.cuda.get_device_capability() < (8, 0):
            instead = {"tf32": "fp32", "bf16": "fp16"}
        return list(dict.fromkeys(instead.get(precision, precision) for precision in wanted))

    def size(self, full: int, shrunk_by: int) -> int:
        return max(full // shrunk_by, 1) if self.shrunk else full


@dataclass
class Operands:
    """Makes a case's tensors. They are random, since zeros draw less power and so run faster."""

    device: torch.device
    precision: Precision
    differentiable: bool = False
    made: list[Tensor] = field(default_factory=list)

    def random(
        self,
        *shape: int,
        layout: torch.memory_format = torch.contiguous_format,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        tensor = torch.randn(shape, dtype=dtype or _DTYPES[self.precision], device=self.device)
        self.made.append(tensor.contiguous(memory_format=layout).requires_grad_(self.differentiable))
        return self.made[-1]


@dataclass(frozen=True)
class Case:
    name: str
    precision: Precision
    prepare: Callable[[Operands], Work]
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered once, around both preparing and timing."""
    pinned: bool = False
    synchronizes: bool = False
    """Each repeat ends in ``torch.cuda.synchronize``, which is no operator and cannot be recorded."""


def both_ways(case: Case) -> Iterator[Case]:
    """The case, and its backward pass alone, with gradients for all of its operands."""

    def prepare_backward(operands: Operands) -> Work:
        operands.differentiable = True
        output = case.prepare(operands)()
        assert isinstance(output, Tensor)
        gradient = torch.randn_like(output)
        return lambda: torch.autograd.grad(output, operands.made, gradient, retain_graph=True)

    yield replace(case, name=f"{case.name} forward")
    yield replace(case, name=f"{case.name} backward", prepare=prepare_backward)


def dimensions(*sizes: int) -> str:
    return "x".join(map(str, sizes))
