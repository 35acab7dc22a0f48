"""Fit the constants on the fitting side of the published tables and our own timings, and write the shipped files."""

import argparse
from pathlib import Path

import cpu_fit
import gpu_fit
import msgspec

from dryfit.errors import DryfitError

_GPU_CONSTANTS = Path(__file__).parents[1] / "src/dryfit/predict/data/gpu.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the tables that docs/accuracy.md lists")
    parser.add_argument("--only", choices=["cpu", "gpu"])
    options = parser.parse_args()
    try:
        # The host's costs come first, since the GPU's steps include them.
        if options.only != "gpu":
            cpu_fit.fit(options.folder)
        if options.only != "cpu":
            _GPU_CONSTANTS.write_bytes(msgspec.json.format(msgspec.json.encode(gpu_fit.fit(options.folder))) + b"\n")
    except DryfitError as error:
        parser.exit(error.exit_code, f"{error}\n")


if __name__ == "__main__":
    main()
