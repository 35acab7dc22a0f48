"""Tell the user's own code from libraries, and say where in it the script is."""

import os
import sys
from functools import cache
from pathlib import Path
from types import FrameType

CELL = ":cell "
"""Joins a notebook's path and a cell's number into the file name of that cell's code."""

_DRYFIT = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(os.__file__).resolve().parent
_STANDARD_PREFIX = f"{_STANDARD_LIBRARY}/"
_START_DIRECTORY = Path.cwd()
_claimed: list[Path] = []
_claimed_libraries: list[str] = []


def claim(path: str) -> None:
    """Count a file, or all under a folder, as the user's wherever it is installed."""
    _claimed.append(Path(path).resolve())
    _claimed_libraries.extend(filter(_is_library, (path, str(_claimed[-1]))))
    is_user_file.cache_clear()


@cache
def is_user_file(filename: str) -> bool:
    """Whether code from this file is outside the standard library, site-packages and dryfit."""
    if not filename or filename.startswith("<"):
        return False
    # Every import asks, so the usual answers come before the costly resolving of links.
    if not _claimed_libraries and _is_library(filename):
        return False
    path = Path(filename).resolve()
    if any(path.is_relative_to(root) for root in _claimed):
        return True
    installed = _is_installed(filename) or _is_installed(str(path))
    # Extension modules written in Cython name their source by a relative path that leads nowhere.
    compiled = path.suffix in (".pyx", ".pxi")
    return not (installed or compiled or path.is_relative_to(_STANDARD_LIBRARY) or is_dryfit_file(filename))


def _is_library(filename: str) -> bool:
    return filename.startswith(_STANDARD_PREFIX) or _is_installed(filename)


def _is_installed(filename: str) -> bool:
    return "/site-packages/" in filename or "/dist-packages/" in filename


def is_dryfit_file(filename: str) -> bool:
    return not filename.startswith("<") and Path(filename).resolve().is_relative_to(_DRYFIT)


def user_location() -> str:
    """``train.py:12`` or ``train.ipynb:cell 3:2`` for the innermost user frame; empty if there is none."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{display_path(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


@cache
def display_path(filename: str, start_directory: Path = _START_DIRECTORY) -> str:
    return os.path.relpath(filename, start_directory) if Path(filename).is_absolute() else filename
