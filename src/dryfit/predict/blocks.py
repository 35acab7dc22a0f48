"""Find a model's repeated blocks from the paths of its modules."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from dryfit.predict.memo import by_identity
from dryfit.records.graph import Graph

_NUMBER_AT_END = re.compile(r"\d+(?=\.|$)")
# A family with less of the blocks' modules than this is a stem or a head, such as bn1 and bn2.
_LEAST_SHARE = 0.1


class Blocks(NamedTuple):
    of_scope: tuple[str, ...]
    """The path of the block that each of the graph's scopes lies in, or nothing."""

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(filter(None, self.of_scope)))


def family(path: str) -> str:
    """``GPT.blocks.*`` for ``GPT.blocks.3``, and ``ResNet.layer*.*`` for ``ResNet.layer2.0``."""
    root, dot, rest = path.partition(".")
    return root + dot + _NUMBER_AT_END.sub("*", rest)


@by_identity(64)
def blocks_of(graph: Graph) -> Blocks:
    """The outermost numbered modules that hold others, looking through stages that only hold a run of blocks."""
    tree = _Tree(graph)
    block_of = {path: block for block in tree.blocks(tree.children[""]) for path in tree.within(block)}
    families = {block: family(block) for block in set(block_of.values())}
    modules = Counter(families[block] for block in block_of.values())
    block_of = {
        path: each for path, each in block_of.items() if modules[families[each]] >= _LEAST_SHARE * len(block_of)
    }
    return Blocks(tuple(block_of.get(scope.module, "") for scope in graph.scopes))


class _Tree:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.children: defaultdict[str, list[str]] = defaultdict(list)
        known = {""}
        for path in dict.fromkeys(scope.module for scope in graph.scopes):
            while path not in known:
                known.add(path)
                parent = path.rpartition(".")[0]
                self.children[parent].append(path)
                path = parent

    def within(self, path: str) -> Iterator[str]:
        yield path
        for child in self.children[path]:
            yield from self.within(child)

    def blocks(self, paths: list[str]) -> Iterator[str]:
        families = defaultdict(list)
        for path in paths:
            if self.children[path]:
                families[family(path)].append(path)
        for name, members in families.items():
            if name.endswith("*") and len(members) > 1 and not self._are_stages(members):
                yield from members
            else:
                yield from self.blocks([child for member in members for child in self.children[member]])

    def _are_stages(self, members: list[str]) -> bool:
        return any(self._has_twins(path) for member in members for path in self.within(member)) and not self._compute(
            set(members)
        )

    def _has_twins(self, parent: str) -> bool:
        holders = [child for child in self.children[parent] if child[-1].isdigit() and self.children[child]]
        contents = {frozenset(each.removeprefix(child) for each in self.children[child]) for child in holders}
        return len(contents) < len(holders)

    def _compute(self, paths: set[str]) -> bool:
        """Whether any of these modules runs a kernel of its own, such as the sum of a residual connection."""
        graph = self._graph
        own = {
            index
            for index, scope in enumerate(graph.scopes)
            if scope.module in paths and scope.role in ("forward", "evaluation")
        }
        return bool(own) and any(op.scope in own and graph.calls[op.call].kind != "view" for op in graph.ops)
