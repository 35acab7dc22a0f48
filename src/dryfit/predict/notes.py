"""What a reader of an estimate should know about this machine in particular."""

from dryfit.hardware.specs import Machine
from dryfit.predict.gpu.attention import has_flash
from dryfit.predict.kernels.kernel import PRODUCTS, Family
from dryfit.predict.memo import by_identity
from dryfit.predict.table import PRECISIONS, kernel_table
from dryfit.records.graph import Graph
from dryfit.records.workload import Capture


def machine_notes(capture: Capture, machine: Machine) -> tuple[str, ...]:
    notes = (note for phase in capture.phases for note in _notes(phase.graph, machine))
    return tuple(dict.fromkeys(notes))


def _notes(graph: Graph, machine: Machine) -> list[str]:
    narrow_types, uses_flash = _demands(graph)
    gpu = machine.gpu
    units = gpu.tflops if gpu else machine.cpu.flops_per_cycle
    device = gpu.name if gpu else machine.cpu.name
    missing = [name for name in narrow_types if name not in units]
    notes = [f"{device} has no {name} units, so those products {_fate(name, machine)}" for name in missing]
    if gpu and uses_flash and not has_flash(gpu):
        notes.append(f"{device} has no flash attention, so it is costed as memory-efficient attention")
    return notes


def _fate(precision: str, machine: Machine) -> str:
    if not machine.gpu:
        return "are emulated, and slower than in fp32; use fp32 there"
    rate = "fp16" if precision == "fp8" and "fp16" in machine.gpu.tflops else "fp32"
    return f"are costed at the {rate} rate; they may run slower or fail"


@by_identity(64)
def _demands(graph: Graph) -> tuple[list[str], bool]:
    table = kernel_table(graph)
    used = {PRECISIONS[index] for index in table.precision[table.among(*PRODUCTS)].tolist()}
    return sorted(used - {"fp32", "fp64", "int8"}), bool(
        table.among(Family.FLASH_ATTENTION, Family.CUDNN_ATTENTION).any()
    )
