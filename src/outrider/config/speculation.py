"""What to draft with, and the fixed shape of the draft tree if one is asked for.

A node of a shape is written as its path of ranks from the root: (0, 1) is the second choice after the first choice.
"""

import ast
import os
import re
from dataclasses import dataclass

from outrider.config import checks
from outrider.errors import InputError

Shape = tuple[tuple[int, ...], ...]

MAX_TREE_NODES = 255

# The text that may go to `ast.literal_eval`. Its length is bounded because Python's parser takes hundreds of bytes for
# each character. The longest valid tree needs half of this length.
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
        raise InputError(
            f"num_speculative_tokens is {length}, but {_TREE} has {len(shape)} nodes; leave num_speculative_tokens out",
            "num_speculative_tokens",
        )
    return shape


@checks.blaming(_TREE)
def _read_tree(tree: object) -> Shape:
    if isinstance(tree, str):
        try:
            tree = ast.literal_eval(tree.strip()) if _SPELLING.fullmatch(tree) else tree
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            raise checks.invalid(_TREE, _WANTED, tree) from None
    nodes = checks.items(_TREE, tree, _WANTED)
    if not 1 <= len(nodes) <= MAX_TREE_NODES:
        raise InputError(f"{_TREE} has {len(nodes)} nodes; give from 1 to {MAX_TREE_NODES}")
    seen: set[tuple[int, ...]] = {()}
    shape = tuple(sorted(map(_read_path, nodes), key=lambda path: (len(path), path)))
    for path in shape:
        if path in seen:
            raise InputError(f"{_TREE} lists {path} twice; remove one")
        if path[:-1] not in seen:
            raise InputError(f"{_TREE} has {path} without its parent; add {path[:-1]}")
        seen.add(path)
    return shape


def _read_path(node: object) -> tuple[int, ...]:
    ranks = checks.items(f"each node of {_TREE}", node, "a path of ranks such as (0,) or (0, 1)")
    if not ranks:
        raise InputError(f"{_TREE} holds an empty path; leave it out, since the root is implied")
    return tuple(checks.integer(f"each rank in {_TREE}", rank, 0) for rank in ranks)


@dataclass(frozen=True)
class Speculation:
    """The speculation options in one form, however they were given.

    Attributes:
        drafters: Names, Hub ids or folders; empty for plain decoding.
        shape: Rank paths sorted by (length, path), without the root; None lets the planner size each tree.
        prompt_lookup_min: Shortest match of the "ngram" drafter.
        prompt_lookup_max: Its longest match.
        suffix_max_depth: Longest match of the "suffix" drafter.
        suffix_corpus_tokens: Tokens of earlier requests to remember; 0 disables matching across requests.
        method: The kind that the drafter's checkpoint must be: "draft_model", "eagle", "eagle3" or "dflash".
        revision: The drafter's branch, tag or commit.
        subfolder: Where the drafter lies in the target's repository; `drafters` then holds only a label.
        tensor_parallel_size: The `draft_tensor_parallel_size` of a `speculative_config`.
    """

    drafters: tuple[str, ...] = ("lookup",)
    shape: Shape | None = None
    prompt_lookup_min: int = 5
    prompt_lookup_max: int = 5
    suffix_max_depth: int = 24
    suffix_corpus_tokens: int = 2**20
    method: str | None = None
    revision: str | None = None
    subfolder: str | None = None
    tensor_parallel_size: int | None = None


def from_options(drafter: object, num_speculative_tokens: object, speculative_token_tree: object) -> Speculation:
    drafters = _drafter_names(drafter)
    shape = fixed_shape(num_speculative_tokens, speculative_token_tree)
    if "none" not in drafters:
        return Speculation(drafters, shape)
    if len(drafters) > 1:
        raise InputError(
            "drafter 'none' cannot be combined with other drafters; give it alone or leave it out", "drafter"
        )
    if shape is not None:
        option = "num_speculative_tokens" if speculative_token_tree is None else "speculative_token_tree"
        raise InputError(f"{option} needs a drafter, but drafter is 'none'; leave one of them out", option)
    return Speculation(drafters=())


def _drafter_names(drafter: object) -> tuple[str, ...]:
    wanted = "'auto', 'none', a drafter's name, a Hub id, a folder, or a list of these"
    given = (drafter,) if isinstance(drafter, str | os.PathLike) else checks.items("drafter", drafter, wanted)
    if not given:
        raise checks.invalid("drafter", wanted, drafter)
    locations = [checks.location("drafter", item, wanted) for item in given]
    names = tuple("lookup" if name == "auto" else name for name in locations)
    for name in names:
        if names.count(name) > 1:
            note = " ('auto' includes it)" if name == "lookup" and "auto" in locations else ""
            raise InputError(f"drafter lists {name!r} twice{note}; give it once", "drafter")
    return names
