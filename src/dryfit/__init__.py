"""Dry-run a training script without a GPU and learn what it should run on."""

from typing import TYPE_CHECKING

from dryfit.errors import DryfitError, ScriptError

if TYPE_CHECKING:
    from dryfit.api import catalog, machine, plan

__all__ = ["DryfitError", "ScriptError", "catalog", "machine", "plan"]


def __getattr__(name: str) -> object:
    # On use, since `--help` and the script's own process import this package too.
    if name in __all__:
        from dryfit import api

        return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
