"""Fixed shapes of draft trees.

A node is written as its path of ranks from the root: (0, 1) is the second choice after the first choice.
"""

import ast
import re

from outrider.config import checks

Shape = tuple[tuple[int, ...], ...]

MAX_TREE_NODES = 255

# Python's parser takes hundreds of bytes for each character, and evaluates sums. The longest chain needs half of this.
_SPELLING = re.compile(r"(?:[-+\s\d,()\[\]]|#[^\r\n]{0,1000}+){0,200000}+")
_TREE = "speculative_token_tree"
_WANTED = "a list of rank paths such as [(0,), (1,), (0, 0)]"


def fixed_shape(num_speculative_tokens: object, speculative_token_tree: object) -> Shape | None:
    """The shape that the two options ask for, parents first; None if they leave it to the planner."""
    length = checks.optional_integer("num_speculative_tokens", num_speculative_tokens, 1, MAX_TREE_NODES)
    if speculative_token_tree is None:
        return None if length is None else tuple((0,) * depth for depth in range(1, length + 1))
    shape = _read_tree(speculative_token_tree)
    if length not in (None, len(shape)):
        raise ValueError(
            f"num_speculative_tokens is {length}, but {_TREE} has {len(shape)} nodes; leave num_speculative_tokens out"
        )
    return shape


def _read_tree(tree: object) -> Shape:
    if isinstance(tree, str):
        try:
            tree = ast.literal_eval(tree.strip()) if _SPELLING.fullmatch(tree) else tree
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise checks.invalid(_TREE, _WANTED, tree) from None
    nodes = checks.items(_TREE, tree, _WANTED)
    if not 1 <= len(nodes) <= MAX_TREE_NODES:
        raise ValueError(f"{_TREE} has {len(nodes)} nodes; give from 1 to {MAX_TREE_NODES}")
    seen: set[tuple[int, ...]] = {()}
    shape = tuple(sorted(map(_read_path, nodes), key=lambda path: (len(path), path)))
    for path in shape:
        if path in seen:
            raise ValueError(f"{_TREE} lists {path} twice; remove one")
        if path[:-1] not in seen:
            raise ValueError(f"{_TREE} has {path} without its parent; add {path[:-1]}")
        seen.add(path)
    return shape


def _read_path(node: object) -> tuple[int, ...]:
    ranks = checks.items(f"each node of {_TREE}", node, "a path of ranks such as (0,) or (0, 1)")
    if not ranks:
        raise ValueError(f"{_TREE} holds an empty path; leave it out, since the root is implied")
    return tuple(checks.integer(f"each rank in {_TREE}", rank, 0) for rank in ranks)
