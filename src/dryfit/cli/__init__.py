"""The ``dryfit`` command. Errors become messages and exit codes here, and nowhere else."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from dryfit.cli import catalog, machine, plan
from dryfit.errors import DryfitError
from dryfit.report.page import legible

_COMMANDS = {"plan": plan, "machine": machine, "catalog": catalog}
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if not words or words[0] not in _COMMANDS:
            return _without_command(words)
        _COMMANDS[words[0]].run(words[1:])
        sys.stdout.flush()
    except DryfitError as error:
        print("dryfit:", "\n".join(map(legible, str(error).expandtabs().split("\n"))), file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("dryfit: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output once more at exit, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return 0


def _without_command(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="dryfit",
        description="Dry-run a training script without a GPU and learn what it should run on.",
        epilog="Start with: dryfit plan train.py --its --own args",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.SUMMARY)
    if parser.parse_args(words).version:
        from importlib.metadata import version

        print("dryfit", version("dryfit"))
        return 0
    parser.print_help(sys.stderr)
    return DryfitError.exit_code
