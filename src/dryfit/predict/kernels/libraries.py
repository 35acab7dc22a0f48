"""The kernels of flash-attn, bitsandbytes and Triton."""

from dryfit.predict.kernels.kernel import Rule

RULES: dict[str, Rule] = {}
