"""What ``torch.compile`` makes of the ops that it covers."""

from dryfit.hardware.specs import Machine
from dryfit.records.workload import Capture


def as_compiled(capture: Capture, machine: Machine) -> Capture:
    """The same object if nothing is compiled."""
    return capture
