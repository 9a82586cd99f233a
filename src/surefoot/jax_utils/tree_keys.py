"""The stored key of each leaf of a pytree."""

import jax

from surefoot.core.stored_keys import get_stored_key


def get_leaf_keys(tree: object, prefix: str = "") -> list[str]:
    """Return one dotted key for each of `jax.tree.leaves(tree)`, in the same order."""
    children, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    keys = []
    for path, child in children:
        if not path:
            return [prefix]
        if isinstance(path[0], jax.tree_util.GetAttrKey):
            key = get_stored_key(type(tree), path[0].name)
        else:
            key = jax.tree_util.keystr(path, simple=True)
        keys += get_leaf_keys(child, f"{prefix}.{key}" if prefix else key)
    return keys
