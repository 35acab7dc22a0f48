"""Published timings of a transformer's small layers. They serve the fit alone.

No other table times casts, broadcasts or backward reductions on a data-centre GPU, where these are slowest against
the memory's rate.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from step_cases import StepCase
from tables import machine_of, rows

_TABLE = "kernels_liger_baselines"
_LAYERS = ("rms_norm", "layer_norm", "rope", "cross_entropy", "relu_squared")
# Shorter timings are mostly the host's.
_LEAST_MS = {"forward": 0.15, "full": 0.6}


def layer_cases(folder: Path) -> Iterator[StepCase]:
    for row in rows(folder, _TABLE, "fitting"):
        timed = row["unit"] == "ms" and float(row["median"]) >= _LEAST_MS.get(row["mode"], math.inf)
        if timed and row["op"] in _LAYERS:
            sizes = json.loads(row["config"]) | {row["x_name"]: int(row["x_value"])}
            tokens = sizes.get("M") or sizes.get("seq_len") or sizes.get("B", 1) * sizes["T"]
            width = next(sizes[name] for name in ("H", "N", "V", "hidden_size") if name in sizes)
            dtype = sizes.get("dtype", "float32").removeprefix("torch.")
            trains = row["mode"] == "full"
            arguments = row["op"], f"--rows={tokens}", f"--width={width}", f"--dtype={dtype}", *["--backward"] * trains
            machine, seconds = machine_of(row), float(row["median"]) / 1e3
            yield StepCase(_TABLE, "layer", trains, row["op"], "layers", arguments, machine, False, seconds, row)
