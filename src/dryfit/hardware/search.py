"""Narrow the catalog by words."""

from collections.abc import Sequence

from dryfit.hardware import catalog
from dryfit.hardware.matches import names_of, unknown_name
from dryfit.hardware.specs import Cpu, Gpu, Machine


def search(words: Sequence[str]) -> tuple[tuple[Gpu, ...], tuple[Cpu, ...], tuple[Machine, ...]]:
    """The entries that match every word. ``gpus``, ``cpus`` and ``instances`` each match a whole list."""
    wanted = " ".join(words).lower().split()

    def matches(entry: Gpu | Cpu | Machine) -> bool:
        description = " ".join(_terms(entry)).lower()
        return all(word in description for word in wanted)

    gpus, cpus, instances = catalog.gpus(), catalog.cpus(), catalog.instances()
    found = tuple(filter(matches, gpus)), tuple(filter(matches, cpus)), tuple(filter(matches, instances))
    if not any(found):
        raise unknown_name("device or instance", " ".join(words), (*gpus, *cpus, *instances))
    return found


def _terms(entry: Gpu | Cpu | Machine) -> tuple[str, ...]:
    if isinstance(entry, Machine):
        device = entry.gpu or entry.cpu
        return "instances", entry.id, *_terms(device)[1:]
    if isinstance(entry, Gpu):
        return "gpus", *names_of(entry), entry.architecture, entry.vendor
    return "cpus", *names_of(entry), entry.architecture
