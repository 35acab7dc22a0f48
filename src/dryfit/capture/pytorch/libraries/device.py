"""The GPU as the libraries' stand-ins see it. Scripts import those by name, so it cannot be handed to them."""

from typing import TYPE_CHECKING

from dryfit.capture.guesses import Guesses

if TYPE_CHECKING:
    from dryfit.capture.pytorch.abilities import Abilities


class NeedsGpu(RuntimeError):
    """The real library would refuse the GPU that the script is shown, or the lack of one."""


class _Device:
    abilities: "Abilities | None" = None
    """None if the script is shown no GPU."""
    guesses = Guesses()
    is_needed = False
    """A kernel has run that no CPU could."""

    def require(self, kernel: str, capability: tuple[int, int] = (0, 0)) -> None:
        if self.abilities is None:
            raise NeedsGpu(f"{kernel} runs only on a GPU")
        self.is_needed = True
        refusal = f"{kernel} needs a GPU of compute capability {capability[0]}.{capability[1]} or more"
        if not self.abilities.kernel_needs(capability, refusal):
            raise NeedsGpu(refusal)


device = _Device()
