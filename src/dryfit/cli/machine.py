"""``dryfit machine``."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from dryfit.cli import terminal

SUMMARY = "say what this machine is good for, and measure it"


def run(words: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="dryfit machine", description=f"{SUMMARY}.", allow_abbrev=False)
    parser.add_argument(
        "--calibrate", action="store_true", help="time the CPU and the GPU, in under a minute, for later plans to use"
    )
    terminal.add_json_option(parser)
    options = parser.parse_args(words)
    from dryfit import api

    to_output = options.json == terminal.STANDARD_OUTPUT
    json = None if to_output or options.json is None else Path(options.json)
    # A spinner's thread would take its time from the cores that are being timed.
    result = api.machine(calibrate=options.calibrate, json=json, on_progress=terminal.Progress(spin=False).update)
    if to_output:
        terminal.show_json(result.to_json())
    else:
        terminal.show(result.page())
