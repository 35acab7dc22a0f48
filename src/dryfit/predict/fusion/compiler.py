"""Compile one piece of a trace: its forward ops and the backward ops that belong to them."""

from collections.abc import Sequence

from dryfit.predict.fusion.attention import with_fused_attention
from dryfit.predict.fusion.builder import Builder
from dryfit.predict.fusion.emission import Launch, launches
from dryfit.predict.fusion.inlining import stored_bodies
from dryfit.predict.fusion.layout import in_channels_last
from dryfit.predict.fusion.lifting import Slot, Step, lift
from dryfit.predict.fusion.lowering import lowered
from dryfit.predict.fusion.padding import with_padded_products
from dryfit.predict.fusion.partition import partitioned
from dryfit.predict.fusion.scheduling import scheduled
from dryfit.predict.fusion.target import Target


def compile_piece(
    steps: Sequence[Step], slots: Sequence[Slot], target: Target, channels_last: bool
) -> list[list[Launch]]:
    """The kernels of the forward pass, and those of the backward pass."""
    nodes = with_padded_products(with_fused_attention(lift(steps, slots), target), target)
    if channels_last:
        nodes = in_channels_last(nodes)
    programs = partitioned(lowered(nodes, Builder(target, channels_last)))
    return [launches(scheduled(stored_bodies(program, target), target), target) for program in programs]
