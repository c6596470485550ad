"""The one acceptance rule: take the target's own token, and walk down the tree while a child holds it.

The token depends on the logits and on noise keyed by position, never on the drafts, so they cannot change the text.
Only nodes on the path are sampled, so penalties and stops see exactly the history that plain decoding would.
"""

import torch
from torch import Tensor

from outrider.batch import Tree
from outrider.engine.request import Request
from outrider.errors import InputError, ModelError
from outrider.interfaces import GrammarCursor, GrammarMatcher
from outrider.ops import Ops
from outrider.outputs import Logprob


def accept(ops: Ops, request: Request, tree: Tree, logits: Tensor, sampled: list[int] | None = None) -> list[int]:
    """Append the accepted tokens and one more to the request, unless it ends first. Returns the accepted nodes.

    `sampled` are the target's tokens after all the nodes, if a device has sampled them already.
    """
    node, accepted = 0, []
    while request.finish_reason is None:
        token = _sample(ops, request, logits[node]) if sampled is None else sampled[node]
        if token < 0:
            request.error, request.finish_reason = _why_no_token(request, logits[node]), "error"
            break
        if request.params.logprobs is not None:
            request.logprobs += logprobs_of(ops, logits[node, None], [token], request.params.logprobs)
        child = tree.child(node, token)
        request.append(token, drafted=child is not None)
        if child is None:
            break
        accepted.append(node := child)
    return accepted


def _sample(ops: Ops, request: Request, row: Tensor) -> int:
    forced = None if request.reasoning is None else request.reasoning.forced
    if forced is not None and (request.constraint is None or request.constraint.fits(forced)):
        return forced
    scores = request.adjust_logits(row, request.tokens, request.num_prompt_tokens)
    if request.constraint is not None:
        return sample_within(request.constraint, ops, request, scores)
    return ops.sample(scores, request.params, request.noise_key, len(request.tokens))


def _why_no_token(request: Request, row: Tensor) -> ValueError:
    params, constraint = request.params, request.constraint
    place = f"token {request.num_generated + 1} of an answer"
    if constraint is not None and constraint.error is not None:
        message = f"structured_outputs could not be followed at {place} ({constraint.error}); simplify it"
        return InputError(message, "structured_outputs")
    limits = {
        "structured_outputs": constraint is not None,
        "allowed_token_ids": params.allowed_token_ids,
        "bad_words": params.bad_words,
        "min_tokens": request.num_generated < params.min_tokens,
        "ignore_eos": constraint is not None and params.ignore_eos,
    }
    names = [name for name, applies in limits.items() if applies]
    if names and row.max().isfinite():
        remedy = f"loosen or remove {'one' if names[1:] else 'it'}"
        return InputError(f"{' with '.join(names)} leaves no choice for {place}; {remedy}", names[0])
    if params.repetition_penalty != 1 and row.max().isfinite():
        return InputError("repetition_penalty leaves no finite logit; bring it nearer to 1", "repetition_penalty")
    return ModelError(
        f"the model gave no finite logit for {place}; check that its weights are not damaged, or try dtype 'float32'"
    )


def logprobs_of(ops: Ops, logits: Tensor, tokens: list[int], num_top: int) -> list[dict[int, Logprob]]:
    """For each row, its token and then the `num_top` likeliest."""
    top = ops.top_tokens(logits, min(max(num_top, 1), logits.shape[1]))
    chosen = logits.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    ranks = ((logits > chosen).sum(1) + 1).tolist()
    own = (chosen[:, 0] - top.normalizers).tolist()
    entries = [{token: Logprob(*pair)} for token, *pair in zip(tokens, own, ranks, strict=True)]
    for entry, ids, values in zip(entries, top.tokens.tolist(), top.logprobs.tolist(), strict=True):
        entry.update({token: Logprob(values[i], i + 1) for i, token in enumerate(ids[:num_top]) if token >= 0})
    return entries


def sample_within(constraint: GrammarMatcher, ops: Ops, request: Request, scores: Tensor) -> int:
    """The next token, from those that the grammar allows. Negative if there is none."""
    params, noise = request.params, (request.noise_key, len(request.tokens))
    # Masking other tokens cannot change an allowed pick, so the costly mask is skipped where possible.
    # That does not hold under top-k, top-p or min-p, whose cut-offs depend on the other tokens.
    if params.temperature == 0 or (params.top_k <= 0 and params.top_p == 1 and params.min_p == 0):
        token = ops.sample(scores, params, *noise)
        if token < 0 or constraint.allows(token):
            return token if constraint.error is None else -1
    masked = torch.where(constraint.mask().to(scores.device), scores, -torch.inf)
    while (token := ops.sample(masked, params, *noise)) >= 0 and constraint.repeats(token):
        masked[token] = -torch.inf
    if token < 0 and params.allowed_token_ids:  # They may spell forced text in other tokens than the mask allows.
        fitting = [token for token in params.allowed_token_ids if constraint.fits(token)]
        others = torch.full_like(scores, -torch.inf)
        others[fitting] = scores[fitting]
        token = ops.sample(others, params, *noise)
    return token if constraint.error is None else -1


def usable_nodes(tree: Tree, request: Request, vocab_size: int) -> Tree:
    """A proposal without its malformed nodes, and those past the request's last position or outside its grammar."""
    root = request.tokens[-1:]
    if tree.tokens[:1] != root or tree.parents[:1] != [-1] or not len(tree) == len(tree.parents) == len(tree.probs):
        return Tree.chain(root)
    room = {0: request.max_length - len(request.tokens) - 1}  # A step also yields one token that is not a draft.
    for node in range(1, len(tree)):
        left = room.get(tree.parents[node], 0)
        if left > 0 and 0 <= tree.tokens[node] < vocab_size and 0 <= tree.probs[node] <= 1:
            room[node] = left - 1
    tree = tree if len(room) == len(tree) else tree.keep(list(room))
    return tree if request.constraint is None else pruned(tree, request.constraint.ahead)


def pruned(tree: Tree, ahead: GrammarCursor) -> Tree:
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
