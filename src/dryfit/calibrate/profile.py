"""What a machine is good for: the rates that plans give it, and the models that its memory can hold."""

from msgspec.structs import replace

from dryfit.calibrate.expectation import expect
from dryfit.hardware.calibration_file import Stored, path_for
from dryfit.hardware.local_profile import CalibrationStatus, DeviceProfile, MachineProfile
from dryfit.hardware.specs import Machine
from dryfit.records.graph import Call, Operand

# fp32 weights and gradients, and AdamW's two moments.
_TRAINING_BYTES_PER_PARAMETER = 16
_HALF_BYTES = 2
_SIDE = 8192
_STREAMED_ELEMENTS = 1 << 28


def profile_of(machine: Machine, stored: Stored) -> MachineProfile:
    status = CalibrationStatus(path=str(path_for(machine)), ignored_because=stored.problem)
    if file := stored.file:
        status = replace(status, measured_on=file.measured_on, torch_version=file.torch_version)
        status = replace(status, unmeasured=file.unmeasured)
    views = [machine, replace(machine, gpu=None, gpus=0)] if machine.gpu else [machine]
    return MachineProfile(machine=machine, devices=tuple(map(_device, views)), calibration=status)


def _device(machine: Machine) -> DeviceProfile:
    gpu, calibration = machine.gpu, machine.calibration
    memory_bytes = gpu.memory_bytes if gpu else machine.ram_bytes
    has_only_fp16 = gpu is not None and "bf16" not in gpu.tflops
    return DeviceProfile(
        device="gpu" if gpu else "cpu",
        basis="calibrated" if calibration and (calibration.gpu or not gpu) else "predicted",
        memory_bytes=memory_bytes,
        fp32_tflops=_product_tflops(machine, "float32", 4),
        half_dtype="fp16" if has_only_fp16 else "bf16",
        half_tflops=_product_tflops(machine, "float16" if has_only_fp16 else "bfloat16", _HALF_BYTES),
        memory_gb_per_second=_streaming_gb_per_second(machine),
        most_trained_parameters=memory_bytes // _TRAINING_BYTES_PER_PARAMETER,
        most_served_parameters=memory_bytes // _HALF_BYTES,
    )


def _product_tflops(machine: Machine, dtype: str, element_bytes: int) -> float:
    left, right, result = (
        Operand(name, (_SIDE, _SIDE), (_SIDE, 1), dtype, element_bytes) for name in ("self", "mat2", "")
    )
    return 2 * _SIDE**3 / expect([Call("aten.mm", (left, right), (result,))], machine).wall_seconds / 1e12


def _streaming_gb_per_second(machine: Machine) -> float:
    total, step, result = (
        Operand(name, (_STREAMED_ELEMENTS,), (1,), "float32", 4, written=name == "self")
        for name in ("self", "other", "")
    )
    call = Call("aten.add_", (total, step), (result,), kind="pointwise")
    return 3 * total.distinct_bytes / expect([call], machine).wall_seconds / 1e9
