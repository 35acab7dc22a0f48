"""Hand-written attention that Inductor turns into a fused call: torch/_inductor/fx_passes/fuse_attention.py.

Its patterns match op for op, copies included, so most ways of writing attention miss them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from dryfit.predict.fusion.dataflow import Kind, Node, Read, Value, dense, users_of
from dryfit.predict.fusion.operators import short_name
from dryfit.predict.fusion.target import Target
from dryfit.records.graph import Call, Operand

_Users = dict[Value, list[Node]]
_HEAD_ALIGNMENT = 8


class _Match(NamedTuple):
    scores: Node
    between: list[Node]
    """From the first product to the second, with the softmax."""
    mixing: Node

    @property
    def names(self) -> list[str]:
        return [short_name(node.call) for node in self.between]

    def step(self, name: str) -> Node | None:
        return next((node for node in self.between if short_name(node.call) == name), None)

    @property
    def operands(self) -> list[Read]:
        """The query, key and value, as the products read them."""
        return [*self.scores.reads, self.mixing.reads[1]]


def with_fused_attention(nodes: list[Node], target: Target) -> list[Node]:
    softmaxes = [node for node in nodes if node.call.name == "aten._softmax" and not node.backward]
    if not softmaxes or target.device == "tpu":
        return nodes
    users = users_of(nodes)
    replaced: dict[Node, Node | None] = {}
    for softmax in softmaxes:
        if (match := _match(softmax, users)) and _has_kernel(match, target):
            replaced |= _replacements(match, softmax, users, target)
    return [new for node in nodes if (new := replaced.get(node, node))]


def _match(softmax: Node, users: _Users) -> _Match | None:
    before, after = _up_to_product(softmax), _down_to_product(softmax, users)
    if not before or len(after) < 2 or after[-1].reads[0].value is not after[-2].outputs[0]:
        return None
    chain = before + after[1:]
    private = all(not node.outputs[0].kept and len(_users_beside(node, users)) == 1 for node in chain[:-1])
    along_keys = len(softmax.call.inputs[0].shape) == 4 and softmax.call.attributes.get("dim") in (-1, 3)
    return _Match(chain[0], chain[1:-1], chain[-1]) if private and along_keys else None


def _users_beside(node: Node, users: _Users) -> list[Node]:
    return [user for user in users[node.outputs[0]] if user.backward == node.backward]


def _up_to_product(node: Node) -> list[Node]:
    chain = [node]
    while chain[-1].call.name != "aten.bmm":
        if len(chain) > 5 or not chain[-1].reads or not (maker := chain[-1].reads[0].value.maker):
            return []
        chain.append(maker)
    return chain[::-1]


def _down_to_product(node: Node, users: _Users) -> list[Node]:
    chain = [node]
    while chain[-1].call.name != "aten.bmm":
        if len(chain) > 5 or not chain[-1].outputs or not (following := _users_beside(chain[-1], users)):
            return []
        chain.append(following[0])
    return chain


def _has_kernel(match: _Match, target: Target) -> bool:
    """Where torch has no fused kernel, the replacement decomposes into what it replaced."""
    query, value = match.scores.call.inputs[0], match.mixing.call.inputs[1]
    if query.dtype != value.dtype or query.shape[-1] != value.shape[-1]:
        return False
    if target.is_cpu:
        return "native_dropout" not in match.names
    return query.shape[-1] % _HEAD_ALIGNMENT == 0 and (query.element_bytes == 2 or target.tf32)


def _is_a_pattern(match: _Match, trains: bool) -> bool:
    """As found by running the pass on each form."""
    casts, drops = "_to_copy" in match.names, "native_dropout" in match.names
    steps = [name for name in match.names if name not in ("_to_copy", "native_dropout")]
    if any(len(node.reads) > 1 for node in match.between if short_name(node.call) in ("mul", "div")):
        return False
    sources = [_before_copy(read) for read in match.operands]
    copied = [source is not read for source, read in zip(sources, match.operands, strict=True)]
    as_given, transposed = not any(copied), all(copied) and all(source.share == 1 for source in sources)
    if steps == ["mul", "_softmax"]:
        return (as_given or all(copied)) and (not trains or (not casts and (as_given or drops)))
    if steps == ["div", "_softmax"]:
        return transposed or (as_given and not (trains and casts))
    if steps == ["div", "add", "_softmax"]:
        return (as_given and not casts) or (transposed and not drops and not (trains and casts))
    return steps == ["add", "_softmax"] and transposed and not trains and not casts


def _before_copy(read: Read) -> Read:
    maker = read.value.maker
    return maker.reads[0] if maker and maker.call.name == "aten.clone" else read


def _replacements(match: _Match, softmax: Node, users: _Users, target: Target) -> dict[Node, Node | None]:
    """The steps between the products are left for dead."""
    later = [user for node in (match.scores, *match.between) for user in users[node.outputs[0]] if user.backward]
    if not _is_a_pattern(match, trains=bool(later)):
        return {}
    gradient = next((user for user in later if user.call.name == "aten._softmax_backward_data"), None)
    products = _backward_products(match, gradient, users) if gradient else []
    if later and len(products) != 4:
        return {}
    forward = _forward(match, softmax.call.inputs[0].shape, target)
    replaced: dict[Node, Node | None] = {match.scores: None, match.mixing: forward, **dict.fromkeys(products)}
    if products:
        replaced[min(products, key=lambda node: node.origin)] = _backward(forward, products)
    return replaced


def _backward_products(match: _Match, gradient: Node, users: _Users) -> list[Node]:
    """Those that give the gradients of the probabilities, and then of the value, the query and the key."""
    before, after = _up_to_product(gradient), _down_to_product(gradient, users)
    if not before or not after or any(len(_users_beside(node, users)) > 1 for node in before + after[:-2]):
        return []
    for_value = [user for user in users[match.mixing.reads[0].value] if user.backward and user is not gradient]
    found = [before[0], *for_value, *_users_beside(after[-2], users)]
    return found if all(node.call.name == "aten.bmm" for node in found) else []


def _forward(match: _Match, shape: Sequence[int], target: Target) -> Node:
    (batch, heads, queries, keys), like = shape, match.scores.call.inputs[0]
    lengths = {"query": queries, "key": keys, "value": keys}
    inputs = [
        dense((batch, heads, n, like.shape[-1]), like.dtype, like.element_bytes, name) for name, n in lengths.items()
    ]
    reads = list(map(_before_copy, match.operands))
    if masking := match.step("add"):
        inputs.append(replace(masking.call.inputs[1], name="attn_bias"))
        reads.append(masking.reads[1])
    dropout = match.step("native_dropout")
    attributes = {"is_causal": False, "dropout_p": dropout.call.attributes.get("p", 0.0) if dropout else 0.0}
    outputs = replace(inputs[0], name=""), dense((batch, heads, queries))
    call = Call(_kernel_name(like, bool(masking), target), tuple(inputs), outputs, attributes)
    return Node(Kind.LIBRARY, call, match.mixing.origin, False, reads, [*match.mixing.outputs, Value.like(outputs[1])])


def _kernel_name(like: Operand, masked: bool, target: Target) -> str:
    if target.is_cpu:
        return "aten._scaled_dot_product_flash_attention_for_cpu"
    return f"aten._scaled_dot_product_{'flash' if like.element_bytes == 2 and not masked else 'efficient'}_attention"


def _backward(forward: Node, products: list[Node]) -> Node:
    call, (result, logsumexp) = forward.call, forward.call.outputs
    saved = replace(result, name="out"), replace(logsumexp, name="logsumexp")
    inputs = replace(result, name="grad_out"), *call.inputs, *saved
    outputs = tuple(replace(each, name="") for each in call.inputs[:3])
    reads = [products[0].reads[0], *forward.reads, *map(Read, forward.outputs)]
    for_value, for_key, for_query = (node.outputs[0] for node in products[1:])
    backward = Call(f"{call.name}_backward", inputs, outputs, call.attributes)
    origin = min(node.origin for node in products)
    return Node(Kind.LIBRARY, backward, origin, True, reads, [for_query, for_key, for_value])
