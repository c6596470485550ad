"""Whether two models mean the same by their token ids, judged from the tokenizer files without building either."""

import filecmp
from pathlib import Path
from typing import NamedTuple

from outrider.files import read_json

_REMEDY = "use a draft model with the target's tokenizer"


class _TokenMap(NamedTuple):
    ordinary: dict[str, int]
    added: dict[str, int]


def compare_tokenizers(draft: Path, target: Path) -> bool:
    """Raise if the tokenizers in these folders conflict. Return whether they could be compared at all."""
    if _same_file(draft, target, "tokenizer.json"):
        return True
    ours = _read(draft)
    theirs = _read(target) if ours else None
    if ours is None or theirs is None:
        return _same_file(draft, target, "tokenizer.model")
    target_ids = theirs.ordinary | theirs.added
    for token, index in (ours.ordinary | ours.added).items():
        if target_ids.get(token, index) != index:
            raise ValueError(
                f"its tokenizer gives {token!r} the id {index}, and the target's {target_ids[token]}; {_REMEDY}"
            )
    # Fine-tunes rename reserved special tokens, so only ordinary ones must agree on what an id spells.
    target_tokens = {index: token for token, index in theirs.ordinary.items() if token not in theirs.added}
    for token, index in ours.ordinary.items():
        if token not in ours.added and target_tokens.get(index, token) != token:
            raise ValueError(
                f"id {index} is {token!r} in its tokenizer, and {target_tokens[index]!r} in the target's; {_REMEDY}"
            )
    return True


def _same_file(first: Path, second: Path, name: str) -> bool:
    try:
        return filecmp.cmp(first / name, second / name, shallow=False)
    except OSError:
        return False


def _read(folder: Path) -> _TokenMap | None:
    whole, vocabulary, added = folder / "tokenizer.json", folder / "vocab.json", folder / "added_tokens.json"
    try:
        if whole.exists():
            contents = read_json(whole)
            tokens = contents["model"]["vocab"]
            if isinstance(tokens, list):  # Unigram: (token, score) in order of id
                tokens = {entry[0]: index for index, entry in enumerate(tokens)}
            extra = {entry["content"]: entry["id"] for entry in contents.get("added_tokens") or ()}
        elif vocabulary.exists():
            tokens, extra = read_json(vocabulary), read_json(added) if added.exists() else {}
        else:
            return None
        if not all(type(index) is int for index in (*tokens.values(), *extra.values())):
            raise TypeError("ids must be integers")
    except (KeyError, TypeError, IndexError, AttributeError):
        raise ValueError(f"the tokenizer in {folder} has no readable vocabulary; download it again") from None
    return _TokenMap(tokens, extra)
