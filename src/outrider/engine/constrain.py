"""A request's grammar, applied to its next token and to its drafts."""

import torch
from torch import Tensor

from outrider.batch import Tree
from outrider.engine.request import Request
from outrider.ops import Ops
from outrider.protocols import Constraint, Lookahead


def sample_within(constraint: Constraint, ops: Ops, request: Request, scores: Tensor) -> int:
    """The next token, from those that the grammar allows. Negative if there is none."""
    params, noise = request.params, (request.noise_key, len(request.tokens))
    # A winner stays the winner when rivals go, unless a filter's cut-off depends on them.
    if params.temperature == 0 or (params.top_k <= 0 and params.top_p == 1 and params.min_p == 0):
        token = ops.sample(scores, params, *noise)
        if token < 0 or constraint.allows(token):
            return token if constraint.error is None else -1
    token = ops.sample(torch.where(constraint.mask().to(scores.device), scores, -torch.inf), params, *noise)
    if token < 0 and params.allowed_token_ids:  # they may spell forced text in a way of their own
        fitting = [token for token in params.allowed_token_ids if constraint.fits(token)]
        others = torch.full_like(scores, -torch.inf)
        others[fitting] = scores[fitting]
        token = ops.sample(others, params, *noise)
    return token if constraint.error is None else -1


def pruned(tree: Tree, ahead: Lookahead) -> Tree:
    """Without the drafts that the grammar forbids, and those that end the answer, whose rows nobody would read."""
    children: dict[int, list[int]] = {}
    for node, parent in enumerate(tree.parents):
        children.setdefault(parent, []).append(node)
    paths: dict[int, list[int]] = {0: []}
    unvisited = children.get(0, [])
    while unvisited:  # depth first, so that the lookahead moves little
        node = unvisited.pop()
        before, token = paths[tree.parents[node]], tree.tokens[node]
        if ahead.allowed(before, [token]) and ahead.goes_on(path := [*before, token]):
            paths[node] = path
            unvisited += children.get(node, [])
    return tree if len(paths) == len(tree) else tree.keep(sorted(paths))
