"""The host issues ops into a queue, and the device works through it. A sync waits until it is empty."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dryfit.predict.schedule import Schedule
from dryfit.predict.table import Floats


@dataclass(frozen=True)
class Timeline:
    """The seconds of each of a schedule's stretches."""

    schedule: Schedule
    host: Floats
    device: Floats
    starved: Floats
    """How long the device would wait for the host, if the stretch began with an empty queue."""

    @classmethod
    def of(cls, schedule: Schedule, host: Floats, device: Floats) -> "Timeline":
        """From each op's seconds on the host and on the device."""
        starts = schedule.starts
        lead = np.cumsum(host - device) + device
        starved = np.maximum.reduceat(lead, starts) - (lead - host)[starts]
        return cls(schedule, np.add.reduceat(host, starts), np.add.reduceat(device, starts), starved)

    @cached_property
    def unhindered_seconds(self) -> float:
        return self.seconds(np.zeros_like(self.host))

    @cached_property
    def host_seconds(self) -> float:
        return float(self.schedule.stretch_repeats @ self.host)

    @cached_property
    def device_seconds(self) -> float:
        return float(self.schedule.stretch_repeats @ self.device)

    def seconds(self, host_work: Floats) -> float:
        """The time of all repeats, in steady state, with this much host work ahead of each stretch."""
        repeats, host = self.schedule.stretch_repeats, self.host + host_work
        busiest = max(float(repeats @ host), self.device_seconds)
        if not self.schedule.ends_in_sync.any():
            return busiest
        return max(busiest, float(repeats @ (self.device + self._device_waits(host_work))))

    def _device_waits(self, host_work: Floats) -> Floats:
        """Since the last sync, the device has waited as long as the host was ever behind it.

        The schedule is a loop, so it is turned to begin after a sync, when the queue is known to be empty.
        """
        syncs = self.schedule.ends_in_sync
        order = (np.arange(len(syncs)) + syncs.argmax() + 1) % len(syncs)
        after_sync = syncs[order - 1]
        interval = np.cumsum(after_sync) - 1
        falls_behind = (self.host + host_work - self.device)[order]
        behind = np.cumsum(falls_behind) - falls_behind
        needed = np.maximum(behind - behind[after_sync][interval] + (host_work + self.starved)[order], 0)
        # Raising each interval above all earlier ones lets one running maximum serve them all.
        floor = interval * needed.max()
        waited = np.maximum.accumulate(needed + floor) - floor
        waits: Floats = np.empty_like(waited)
        waits[order] = waited - np.where(after_sync, 0, waited[np.arange(len(waited)) - 1])
        return waits
