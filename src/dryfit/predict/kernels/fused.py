"""The kernels that a compiler generates."""

from dryfit.predict.kernels.kernel import Rule

RULES: dict[str, Rule] = {}
