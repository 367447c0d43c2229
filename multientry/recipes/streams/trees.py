"""Finding things among nested arguments and results."""

from typing import Any

from multientry.lowering.upstream.pytrees import pytree


def leaves_of(kind: Any, tree: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, kind)]
