"""Stand in for packages that cannot be installed without a GPU, when the script cannot do without them.

A script that has a fallback takes it, as it would in this environment: fallbacks need more memory, so that is the
safe guess. Triton is the exception, since every machine with a GPU has it.

This module is in place before torch is imported, and must not import it.
"""

import ast
import importlib
import linecache
import opcode
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

from dryfit.capture.guesses import Guesses
from dryfit.script.sources import is_user_file, user_location

_MACHINERY = ("importlib", "_frozen_importlib", "dryfit.")


@dataclass(frozen=True)
class Package:
    distribution: str
    version: str
    mention: str
    """A pattern for its name in an error message."""
    modules: Mapping[str, str]
    """The stand-in for each of its modules, relative to this package. `*` serves those that are not listed."""
    compiled: tuple[str, ...] = ()
    """Modules that load a CUDA library, and so are replaced even where the package is installed."""
    comes_with_torch: bool = False
    """CUDA builds of torch depend on it, so a machine with a GPU has it."""


PACKAGES = {
    "flash_attn": Package(
        "flash-attn",
        "2.8.3",
        r"flash[-_ ]?att",
        {
            "flash_attn": "flash.version2",
            "flash_attn.flash_attn_interface": "flash.version2",
            "flash_attn.bert_padding": "flash.padding",
            "flash_attn.layers.rotary": "flash.rotary",
            "flash_attn.losses.cross_entropy": "flash.cross_entropy",
            "flash_attn.ops.rms_norm": "flash.norms",
            "flash_attn.ops.triton.cross_entropy": "flash.cross_entropy",
            "flash_attn.ops.triton.layer_norm": "flash.norms",
            "flash_attn.ops.triton.rotary": "flash.rotary",
        },
        compiled=("flash_attn", "flash_attn.flash_attn_interface", "flash_attn.ops.rms_norm"),
    ),
    "flash_attn_interface": Package(
        "flash-attn-3",
        "3.0.0",
        r"flash_attn_interface|flash[-_ ]?att\w*[-_ ]?3",
        {"flash_attn_interface": "flash.version3"},
        compiled=("flash_attn_interface",),
    ),
    "triton": Package("triton", "3.5.0", "triton", {"*": "triton.absent"}, comes_with_torch=True),
    "xformers": Package(
        "xformers",
        "0.0.32",
        "xformers",
        dict.fromkeys(("xformers.ops", "xformers.ops.fmha", "xformers.ops.fmha.attn_bias"), "xformers"),
    ),
}


class Packages:
    """A finder and loader on `sys.meta_path`."""

    def __init__(self, guesses: Guesses, on_gpu: bool, assumed: Iterable[str]) -> None:
        self._guesses, self._on_gpu = guesses, on_gpu
        self._assumed = set(assumed if on_gpu else ())
        self._withheld: dict[str, str] = {}
        """Each with the user's line that asked for it, or nothing if a library did."""

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def require(self, name: str) -> bool:
        """True if the package was missing until now."""
        if is_missing := name not in self._assumed and not _installed(name):
            self._assumed.add(name)
        return is_missing

    def missed(self, error: BaseException | None) -> tuple[str, ...]:
        """The packages whose absence may be why the script failed."""
        return tuple(
            name
            for name, location in self._withheld.items()
            if name not in self._assumed and (location or re.search(PACKAGES[name].mention, str(error), re.I))
        )

    def note_fallbacks(self) -> None:
        for name, location in self._withheld.items():
            if location and name not in self._assumed:
                advice = f"a plain `import {name}` first plans with it"
                self._guesses.add(f"{name} is not installed, so the script's fallback is planned; {advice}", location)

    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if (package := PACKAGES.get(top)) is None:
            return None
        if name != top and name not in package.compiled and top not in self._assumed:
            return None
        if installed := _installed(top):
            real = PathFinder.find_spec(name, path)
            replaced = name in package.compiled and not is_user_file(installed.origin or "")
            return self._spec(name, real.submodule_search_locations) if real and replaced else None
        if name == top and not self._is_wanted(top):
            return None
        has_module = any(each == "*" or f"{each}.".startswith(f"{name}.") for each in package.modules)
        return self._spec(name, []) if has_module else None

    def find_distributions(self, context: Any) -> Iterator[Any]:
        for name in self._assumed:
            if context.name is None or context.name.replace("_", "-") == PACKAGES[name].distribution:
                yield _distribution(name)

    def create_module(self, _spec: ModuleSpec) -> None:
        importlib.import_module("torch")  # the dry run must be set up before a stand-in is half imported

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        package = PACKAGES[name.partition(".")[0]]
        source = package.modules.get(name) or package.modules.get("*")
        stand_in = importlib.import_module(f"{__package__}.{source}") if source else None

        def look_up(attribute: str) -> Any:
            if any(f"{each}.".startswith(f"{name}.{attribute}.") for each in package.modules):
                return importlib.import_module(f"{name}.{attribute}")
            if attribute.startswith("__") or not hasattr(stand_in, attribute):
                raise AttributeError(f"dryfit's stand-in for {name} has no {attribute!r}")
            return getattr(stand_in, attribute)

        public = [each for each in dir(stand_in) if not each.startswith("_")]
        vars(module).update(__getattr__=look_up, __version__=package.version, __all__=public)
        if name in self._assumed and not package.comes_with_torch:
            self._guesses.add(f"{package.distribution} is not installed here; the plan assumes that the job has it")

    def _spec(self, name: str, locations: list[str] | None) -> ModuleSpec:
        spec = ModuleSpec(name, self)  # type: ignore[arg-type]
        spec.submodule_search_locations = locations
        return spec

    def _is_wanted(self, name: str) -> bool:
        frames, comes_with_torch = list(_importing_frames()), PACKAGES[name].comes_with_torch
        if comes_with_torch and frames[0].f_globals["__name__"].startswith("torch."):
            return False  # torch wants it only to compile, which a dry run never does
        if comes_with_torch or (self._on_gpu and _cannot_do_without(frames)):
            self._assumed.add(name)
        elif self._on_gpu and not self._withheld.get(name):
            self._withheld[name] = user_location() if is_user_file(frames[0].f_code.co_filename) else ""
        return name in self._assumed


def _installed(name: str) -> ModuleSpec | None:
    finders = (finder for finder in sys.meta_path if not type(finder).__module__.startswith("dryfit."))
    specs = (finder.find_spec(name, None) for finder in finders)
    return next((spec for spec in specs if spec and spec.loader), None)  # a bare folder has no loader


def _distribution(name: str) -> Any:
    from importlib.metadata import Distribution

    package = PACKAGES[name]
    files = {"METADATA": f"Name: {package.distribution}\nVersion: {package.version}\n", "top_level.txt": name}
    members = {"read_text": staticmethod(files.get), "locate_file": staticmethod(str)}
    return type("StandIn", (Distribution,), members)()


def _importing_frames() -> Iterator[FrameType]:
    """The frame that asked for a module and, while that is itself being imported, those that asked in turn."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_globals.get("__name__", "").startswith(_MACHINERY):
            yield frame
            if frame.f_code.co_name != "<module>" or frame.f_globals["__name__"] == "__main__":
                return
        frame = frame.f_back


def _cannot_do_without(frames: list[FrameType]) -> bool:
    """It is an import statement, not a probe such as `find_spec`, and nothing would catch its failure."""
    imports = frames[0].f_code.co_code[frames[0].f_lasti] == opcode.opmap["IMPORT_NAME"]
    return imports and not any(_catches(each) for frame in frames for each in _statements_around(frame))


def _statements_around(frame: FrameType) -> Iterator[ast.stmt]:
    body = ast.parse("".join(linecache.getlines(frame.f_code.co_filename))).body
    while found := [each for each in body if each.lineno <= frame.f_lineno <= (each.end_lineno or 0)]:
        yield found[-1]
        body = [child for child in ast.iter_child_nodes(found[-1]) if isinstance(child, ast.stmt)]


def _catches(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.With):
        return "suppress(" in ast.unparse(statement.items[0])
    handlers = statement.handlers if isinstance(statement, ast.Try) else []
    return any(not isinstance(handler.body[-1], ast.Raise) for handler in handlers)
