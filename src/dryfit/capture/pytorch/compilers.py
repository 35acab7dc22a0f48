"""Run compiled and scripted code eagerly, noting what `torch.compile` covered."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from dryfit.capture.guesses import Guesses
from dryfit.instrument.scopes import EAGER, Compilation, Scopes
from dryfit.script.patching import after_import

# torch._inductor.list_mode_options() gives these "triton.cudagraphs".
_MODES_WITH_CUDA_GRAPHS = ("reduce-overhead", "max-autotune")


def install(scopes: Scopes, guesses: Guesses) -> None:
    _follow_compile(scopes, guesses)
    _skip_exports(guesses)


def _compilation(backend: Any, mode: str | None, options: dict[str, Any] | None) -> Compilation:
    """Any backend but Inductor is taken to run the eager kernels, as those for debugging do."""
    if backend not in (None, "inductor"):
        return Compilation(replayed=backend == "cudagraphs")
    return Compilation(True, mode in _MODES_WITH_CUDA_GRAPHS or bool(options and options.get("triton.cudagraphs")))


def _follow_compile(scopes: Scopes, guesses: Guesses) -> None:
    def marked(function: Callable[..., Any], compilation: Compilation) -> Callable[..., Any]:
        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            with scopes.compiling(compilation):
                return function(*args, **kwargs)

        return run

    @functools.cache
    def wrapper_type() -> Any:
        # Lightning and Accelerate recognise a compiled model by this class.
        from torch._dynamo.eval_frame import OptimizedModule

        class Compiled(OptimizedModule):
            def _initialize(self) -> None:
                self.forward = self.dynamo_ctx(self._orig_mod.__call__)

        return Compiled

    def wrapped(target: Any, compilation: Compilation) -> Any:
        if isinstance(target, nn.Module):
            return wrapper_type()(target, _Context(functools.partial(marked, compilation=compilation)))
        return marked(target, compilation)

    def compile_(model: Any = None, **settings: Any) -> Any:
        if model is None:
            return functools.partial(compile_, **settings)
        if settings.get("disable"):
            return model
        backend = settings.get("backend")
        if backend not in (None, "inductor", "cudagraphs") and "eager" not in str(backend):
            guesses.add(f"the backend {getattr(backend, '__name__', backend)} is taken to run the eager kernels")
        return wrapped(model, _compilation(backend, settings.get("mode"), settings.get("options")))

    def disable(fn: Any = None, recursive: bool = True, **_options: Any) -> Any:
        if fn is None:
            return functools.partial(disable, recursive=recursive)
        return marked(fn, EAGER) if recursive and inspect.isroutine(fn) else fn

    torch.compile = compile_
    torch.compiler.disable = disable


def _skip_exports(guesses: Guesses) -> None:
    def skipped_export(*_args: Any, **_kwargs: Any) -> None:
        guesses.add("exporting the model was skipped")

    def unscripted(target: Any, *_args: Any, **_kwargs: Any) -> Any:
        if isinstance(target, nn.Module):
            target.__dict__.setdefault("save", skipped_export)
        return target

    torch.jit.script = torch.jit.trace = torch.jit.freeze = unscripted  # type: ignore[assignment]
    torch.jit.save = skipped_export
    after_import("torch.onnx", lambda onnx: setattr(onnx, "export", skipped_export))


class _Context:
    """Takes the place of Dynamo's context, from which libraries read the settings. Lightning also calls it."""

    callback = None
    compiler_config = None

    def __init__(self, mark: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._mark = mark

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._mark(function)
