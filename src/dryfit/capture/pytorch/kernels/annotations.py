"""Tell the cost model what an operator's arguments cannot say, such as the width of an attention window."""

from typing import Any

from torch._ops import OpOverload

pending: dict[int, dict[str, Any]] = {}
"""More attributes for the next call of an operator, by the operator's identity. The simulator takes them."""


def annotated(operator: OpOverload, backward: OpOverload, attributes: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Call an operator that returns a tuple. Its call, and that of its derivative, get these attributes."""
    if not attributes:
        return operator(*args, **kwargs)
    pending[id(operator)] = attributes
    results = operator(*args, **kwargs)
    if node := results[0].grad_fn:
        node.register_prehook(lambda _gradients: pending.__setitem__(id(backward), attributes))
    return results
