"""What to draft with, and in what shape."""

import os
from dataclasses import dataclass

from outrider.config import checks
from outrider.config.shape import Shape, fixed_shape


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
        raise ValueError("drafter 'none' cannot be combined with other drafters; give it alone or leave it out")
    if shape is not None:
        option = "num_speculative_tokens" if speculative_token_tree is None else "speculative_token_tree"
        raise ValueError(f"{option} needs a drafter, but drafter is 'none'; leave one of them out")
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
            raise ValueError(f"drafter lists {name!r} twice{note}; give it once")
    return names
