"""Read ``PYTORCH_ALLOC_CONF`` as torch does (c10/core/AllocatorConfig.cpp)."""

import re
from collections.abc import Mapping

import msgspec
from msgspec.structs import asdict, replace

from dryfit.records.workload import AllocatorSettings

# torch takes the first that is set, and does not merge them.
VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_OPTION = r"(\w+):(\[[^]]*]|[^],:[]+)(?:,|$)"
_ROUNDING_INTERVALS = 16
_SIZES = ("max_split_size_mb", "max_non_split_rounding_mb")


def options_in(environment: Mapping[str, str]) -> str:
    return next((environment[name] for name in VARIABLES if name in environment), "")


def blas_workspace_kib(environment: Mapping[str, str]) -> int | None:
    """``:4096:8``, which scripts set to be deterministic, is eight times 4,096 KiB."""
    pools = re.findall(r":([0-9]{1,7}):([0-9]{1,4})", environment.get("CUBLAS_WORKSPACE_CONFIG", ""))
    return sum(int(size) * int(count) for size, count in pools) if pools else None


def with_options(settings: AllocatorSettings, text: str) -> AllocatorSettings:
    """Raises ValueError where torch would. Options that do not bear on the GPU's peak are passed over."""
    text = "".join(text.split())
    if re.sub(_OPTION, "", text):
        raise ValueError("options must be written name:value,name:value")
    options = dict(re.findall(_OPTION, text))
    # Each reading starts these afresh, and leaves the others as they were.
    fields = asdict(replace(settings, roundup_power2_divisions=(), **dict.fromkeys(_SIZES)))
    fields |= {name: _value(name, value) for name, value in options.items() if name in fields}
    if options.get("backend") == "cudaMallocAsync":  # the driver's pool also maps pages as they are needed
        fields["expandable_segments"] = True
    settings = msgspec.convert(fields, AllocatorSettings)
    for name in _SIZES:
        if fields[name] is not None and fields[name] < settings.large_segment_size_mb:
            raise ValueError(f"{name} must be at least {settings.large_segment_size_mb}")
    return settings


def _value(name: str, text: str) -> object:
    if name == "expandable_segments":
        if text not in ("True", "False"):
            raise ValueError(f"{name} must be True or False")
        return text == "True"
    if name == "roundup_power2_divisions":
        return _divisions(text)
    return float(text) if name == "per_process_memory_fraction" else int(text)


def _divisions(text: str) -> tuple[int, ...]:
    """One number, or a list such as ``[256:1,512:2,>:4]`` by size in MiB. The first entry covers smaller sizes too."""
    if not text.startswith("["):
        return (_power_of_two(text),)
    divisions, last = [0] * _ROUNDING_INTERVALS, None
    for size, count in (entry.split(":") for entry in text.strip("[]").split(",")):
        if size == ">":
            start, stop = (last or 0) + 1, _ROUNDING_INTERVALS
        else:
            stop = min(_power_of_two(size).bit_length(), _ROUNDING_INTERVALS)
            start, last = 0 if last is None else stop - 1, stop - 1
        divisions[start:stop] = [int(count) and _power_of_two(count)] * (stop - start)
    return tuple(divisions)


def _power_of_two(text: str) -> int:
    if int(text) < 1 or int(text).bit_count() != 1:
        raise ValueError(f"{text} is not a power of two")
    return int(text)
