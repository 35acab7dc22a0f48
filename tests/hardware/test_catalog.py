import pytest

from dryfit.errors import DryfitError
from dryfit.hardware import catalog
from dryfit.hardware.resolve import resolve
from dryfit.hardware.search import search

DEVICES = (*catalog.gpus(), *catalog.cpus())
NVIDIA = [gpu for gpu in catalog.gpus() if gpu.vendor == "nvidia"]


def one(text):
    (machine,) = resolve(text)
    return machine


def test_every_id_and_alias_names_its_own_device():
    for device in DEVICES:
        for name in (device.id, *device.aliases):
            machine = one(name.upper())
            assert (machine.gpu or machine.cpu) == device
            assert one(machine.id) == machine


def test_every_printed_name_finds_a_card_that_prints_it():
    other = {gpu.name for gpu in catalog.gpus() if one(gpu.name).gpu.name != gpu.name}
    assert other == {"NVIDIA H100"}  # People who type that mean the common one.


def test_every_instance_is_named_by_its_id_and_has_a_dated_credited_price():
    for machine in catalog.instances():
        assert one(machine.id.lower()) == machine
        assert machine.price.dated.startswith("20")
        assert "Apache-2.0" in machine.price.source


def test_fp32_rates_follow_from_the_cores_and_the_clock():
    for gpu in NVIDIA:
        lanes = 64 if gpu.capability in {(6, 0), (7, 0), (7, 5), (8, 0)} else 128
        derived = 2 * lanes * gpu.multiprocessors * gpu.boost_ghz / 1000
        assert gpu.tflops["fp32"] == pytest.approx(derived, rel=0.02), gpu.id


def test_tensor_rates_follow_from_the_cores_and_the_clock():
    fp16_flops_per_cycle = {(7, 0): 1024, (8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
    for gpu in (each for each in NVIDIA if each.architecture != "pascal"):
        is_halved = "GeForce" in gpu.name or gpu.id in {"a10g", "l40"}
        per_cycle = fp16_flops_per_cycle.get(gpu.capability, 512 if is_halved else 1024)
        share = gpu.tflops["fp16"] / (per_cycle * gpu.multiprocessors * gpu.boost_ghz / 1000)
        # The data sheets of these generations rate tensor cores at a clock below the boost.
        assert (0.86 if gpu.capability in {(9, 0), (10, 0), (10, 3)} else 0.98) < share < 1.02, gpu.id
        for dtype, ratio in {"tf32": 0.5, "bf16": 1, "fp8": 2}.items():
            if dtype in gpu.tflops:
                assert gpu.tflops[dtype] == pytest.approx(ratio * gpu.tflops["fp16"], rel=0.03), gpu.id


# Operations per clock and compute unit, from the microarchitecture pages of ROCm's docs.
@pytest.mark.parametrize(
    ("architecture", "per_cycle"),
    [
        ("cdna1", {"fp32": 128, "fp32_matrix": 256, "fp16": 1024, "bf16": 512}),
        ("cdna2", {"fp32": 128, "fp32_matrix": 256, "fp16": 1024, "bf16": 1024}),
        ("cdna3", {"fp32": 256, "fp32_matrix": 256, "tf32": 1024, "fp16": 2048, "bf16": 2048, "fp8": 4096}),
    ],
)
def test_amd_rates_follow_from_the_compute_units_and_the_clock(architecture, per_cycle):
    for gpu in search(["gpus", architecture])[0]:
        derived = {key: count * gpu.multiprocessors * gpu.boost_ghz / 1000 for key, count in per_cycle.items()}
        assert {key: rate for key, rate in gpu.tflops.items() if key != "fp64"} == pytest.approx(derived, rel=0.01)


def test_an_mi250_is_one_die_and_no_hopper():
    mi250, h100 = one("AMD Instinct MI250").gpu, one("h100").gpu
    assert (mi250.devices_per_card, mi250.multiprocessors, round(mi250.memory_mib / 1024)) == (2, 104, 64)
    assert mi250.capability == h100.capability == h100.cuda_capability
    assert mi250.cuda_capability is None


# From nvidia-smi in SpareCores/sc-inspector-data@804d3c7. Bus widths are TechPowerUp's, or XLA's (B200).
@pytest.mark.parametrize(
    ("name", "total_mib", "reserved_mib", "memory_mhz", "bus_bits"),
    [
        ("Tesla T4", 15360, 448, 5001, 256),
        ("Tesla V100-SXM2-16GB", 16384, 240, 877, 4096),
        ("Tesla V100-SXM2-32GB", 32768, 274, 877, 4096),
        ("Tesla V100-PCIE-16GB", 16384, 240, 877, 4096),
        ("Tesla V100S-PCIE-32GB", 32768, 274, 1107, 4096),
        ("NVIDIA A10", 23028, 512, 6251, 384),
        ("NVIDIA A10G", 23028, 439, 6251, 384),
        ("NVIDIA A100-SXM4-40GB", 40960, 620, 1215, 5120),
        ("NVIDIA A100-SXM4-80GB", 81920, 869, 1593, 5120),
        ("NVIDIA A100 80GB PCIe", 81920, 768, 1512, 5120),
        ("NVIDIA L4", 23034, 469, 6251, 192),
        ("NVIDIA L40S", 46068, 609, 9001, 384),
        ("NVIDIA H100 80GB HBM3", 81559, 479, 2619, 5120),
        ("NVIDIA H100 PCIe", 81559, 551, 1593, 5120),
        ("NVIDIA H100 NVL", 95830, 509, 2619, 6016),
        ("NVIDIA H200", 143771, 614, 3201, 6144),
        ("NVIDIA B200", 183359, 735, 3996, 7680),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97887, 635, 12481, 512),
    ],
)
def test_memory_agrees_with_real_cards(name, total_mib, reserved_mib, memory_mhz, bus_bits):
    gpu = catalog.gpu_named(name)
    assert 0 <= total_mib - reserved_mib - gpu.memory_mib < 128
    assert gpu.memory_gb_per_second == pytest.approx(2 * memory_mhz * bus_bits / 8000, rel=0.03)


def test_every_instance_fits_in_two_sockets_of_its_cpu():
    for machine in catalog.instances():
        assert machine.cores <= 2 * machine.cpu.cores, machine.id
        assert machine.vcpus <= machine.cores * machine.cpu.threads_per_core, machine.id


def test_types_come_with_the_architectures_that_have_them():
    for gpu in NVIDIA:
        assert ("fp16" in gpu.tflops) == (gpu.capability >= (7, 0)), gpu.id
        assert ("bf16" in gpu.tflops) == ("tf32" in gpu.tflops) == (gpu.capability >= (8, 0)), gpu.id
        assert ("fp8" in gpu.tflops) == (gpu.capability >= (8, 9)), gpu.id


@pytest.mark.parametrize(("name", "tflops"), [("rtx-4090", 165), ("a10", 125), ("a10g", 70), ("h100", 989)])
def test_tensor_rates_are_dense_with_fp32_accumulation(name, tflops):
    assert catalog.gpu_named(name).tflops["bf16"] == pytest.approx(tflops, abs=1)


@pytest.mark.parametrize(
    ("text", "id_", "nodes", "gpus"),
    [
        ("nvidia h100 80gb hbm3", "h100-sxm", 1, 1),
        ("A100-SXM4-40GB", "a100-sxm-40gb", 1, 1),
        ("RTX4090", "rtx-4090", 1, 1),
        ("AMD MI300X", "mi300x", 1, 1),
        ("8xmi300x", "8xmi300x", 1, 8),
        ("TPU v6 lite", "tpu-v6e", 1, 1),
        ("4x4090", "4xrtx-4090", 1, 4),
        ("8 x H100", "8xh100-sxm", 1, 8),
        ("4x8xh100", "4x8xh100-sxm", 4, 8),
        ("p5.48xlarge", "aws:p5.48xlarge", 1, 8),
        ("2xaws:p5.48xlarge", "2xaws:p5.48xlarge", 2, 8),
        ("azure:NC24ads_A100_v4", "azure:Standard_NC24ads_A100_v4", 1, 1),
        ("2xxeon-8488c", "2xxeon-8488c", 1, 0),
        ("Intel(R) Xeon(R) Platinum 8259CL CPU @ 2.50GHz", "xeon-8259cl", 1, 0),
        ("AMD EPYC 7763 64-Core Processor", "epyc-7763", 1, 0),
    ],
)
def test_resolves_each_form(text, id_, nodes, gpus):
    machine = one(text)
    assert (machine.id, machine.nodes, machine.gpus) == (id_, nodes, gpus)


def test_a_bare_device_states_its_host_and_is_priced_only_if_it_is_rented():
    single, eight = one("h100"), one("8xh100")
    assert "16 vCPUs" in single.assumed[0]
    assert f"${single.price.usd_per_hour:.2f}/h" in single.assumed[1]
    assert eight.price.usd_per_hour == pytest.approx(8 * single.price.usd_per_hour)
    assert one("rtx-4090").price is None


@pytest.mark.parametrize(
    ("device", "instance"),
    [
        ("h100", "aws:p5.4xlarge"),
        ("a100", "gcp:a2-ultragpu-1g"),
        ("8xa100", "aws:p4de.24xlarge"),
        ("a10", "azure:Standard_NV36ads_A10_v5"),
    ],
)
def test_a_bare_device_costs_the_least_that_it_can_be_rented_for(device, instance):
    assert one(device).price.usd_per_hour == one(instance).price.usd_per_hour
    assert instance in one(device).assumed[1]


@pytest.mark.parametrize(
    ("instance", "share"),
    [("g4dn.xlarge", 0.5), ("g6e.xlarge", 0.5), ("g2-standard-4", 0.5), ("a3-highgpu-1g", 0.5), ("p4d.24xlarge", 1)],
)
def test_some_hosts_give_a_card_half_its_link(instance, share):
    gpu = one(instance).gpu
    assert gpu.host_link_gb_per_second == share * one(gpu.id).gpu.host_link_gb_per_second


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("h101", "h100-sxm"),
        ("8xl41", "l4"),
        ("aws:p5.47xlarge", "aws:p5.48xlarge"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "rtx-4090"),
        ("", "dryfit catalog"),
        ("0xh100", "at least 1"),
        ("2x8xaws:p5.48xlarge", "one count"),
    ],
)
def test_an_unknown_machine_gets_advice_and_no_stand_in(text, advice):
    with pytest.raises(DryfitError, match=advice):
        resolve(text)


def test_search_keeps_what_matches_every_word():
    gpus, cpus, instances = search(["AWS", "h100"])
    assert (gpus, cpus) == ((), ())
    assert [each.id for each in instances] == ["aws:p5.4xlarge", "aws:p5.48xlarge"]
    assert search(["gpus"]) == (catalog.gpus(), (), ())
