"""How far a weight type's next-token distributions are from float32 Transformers', on the model's own answers.

    python scripts/measure_quality.py MODEL --prompts FILE --weights int4 Q4_0 --llama-cpp FOLDER --models FOLDER

The answers and float32's logits are cached, so later runs score the same positions, and quickly. One engine runs at a
time, so the peak memory is that of the model in float32. A model with no chat template continues passages instead.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from peers import quality
from peers.kit import Kit, positive
from peers.processes import EngineError
from peers.settings import OURS, Setting

from outrider.models.checkpoint import Checkpoint
from outrider.text.conversation import encode_conversation
from outrider.text.prompt_files import read_prompts
from outrider.text.tokenizer import Tokenizer

_SHORT = 128  # the most tokens of a prompt with its chat template
_OPENING = 48  # the tokens of a passage that a model with no chat template is given


def short_prompts(path: Path, model: str, count: int) -> list[list[int]]:
    """The file's first distinct prompts that suit the model."""
    found: dict[tuple[int, ...], list[int]] = {}
    for tokens in _suitable(path, Tokenizer.load(Checkpoint.open(model).folder)):
        found[tuple(tokens)] = tokens
        if len(found) == count:
            return list(found.values())
    raise ValueError(f"{count} prompts are needed, but {path} has {len(found)} of a suitable length; lower --limit")


def _suitable(path: Path, tokenizer: Tokenizer) -> Iterator[list[int]]:
    for row in read_prompts(path):
        messages = row.messages or [{"role": "user", "content": row.text or ""}]
        if tokenizer.has_chat_template:
            # The instructions for thinking can be longer than a short prompt.
            tokens, _ = encode_conversation(tokenizer, messages, chat_template_kwargs={"enable_thinking": False})
            if len(tokens) <= _SHORT:
                yield tokens
        elif len(tokens := tokenizer.encode_batch([messages[-1]["content"]])[0]) > _SHORT:
            yield tokens[:_OPENING]


def setting_of(model: str, weights: str, kv_cache_dtype: str | None) -> Setting:
    setting = quality.scoring_setting(model, weights)
    if kv_cache_dtype is None:
        return setting
    if setting.engine != OURS:
        raise ValueError(f"--kv-cache-dtype is an option of Outrider; measure {weights} in a run without it")
    return replace(setting, options=setting.options | {"kv_cache_dtype": kv_cache_dtype})


def main(flags: argparse.Namespace) -> None:
    kit = Kit.from_flags(flags)
    settings = [setting_of(flags.model, name, flags.kv_cache_dtype) for name in flags.weights]
    for setting in settings:
        kit.check(setting, scoring=True)
    prompts = short_prompts(flags.prompts, flags.model, flags.limit)
    reference = quality.Reference(kit, flags.model, prompts, flags.max_tokens)
    cache = f" with KV in {flags.kv_cache_dtype}" if flags.kv_cache_dtype else ""
    for name, setting in zip(flags.weights, settings, strict=True):
        count, divergence, same = quality.means(reference.compare(setting))
        print(f"{name}{cache}, {count} positions: mean KL {divergence:.4f}, same top token {same:.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--limit", type=positive, default=quality.NUM_PROMPTS, help="short prompts to answer")
    parser.add_argument("--max-tokens", type=positive, default=quality.MAX_TOKENS)
    parser.add_argument("--weights", nargs="+", default=["int8"], choices=quality.WEIGHTS)
    parser.add_argument("--kv-cache-dtype", choices=["int8"], help="the type of Outrider's KV cache")
    Kit.add_flags(parser)
    try:
        main(parser.parse_args())
    except (ValueError, EngineError) as error:
        parser.exit(1, f"error: {error}\n")
