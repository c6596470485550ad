"""Prompts for scripts written around vLLM's benchmark data sets: random tokens, or the rows of a local file."""

import random
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from outrider.config import checks
from outrider.errors import InputError
from outrider.text.prompt_files import read_prompts

__all__ = ["SampleRequest", "add_dataset_parser", "get_samples"]

_FROM_FILES = ("custom", "sharegpt", "spec_bench")


@dataclass
class SampleRequest:
    """A prompt as text, or as messages with `--enable-multimodal-chat`, and the number of its tokens."""

    prompt: Any
    prompt_len: int
    multi_modal_data: None = None


def add_dataset_parser(parser: ArgumentParser) -> None:
    """Add the flags that `get_samples` reads."""
    add = parser.add_argument_group("Prompts").add_argument
    add("--dataset-name", default="random", help=f"random, or {', '.join(_FROM_FILES)} for --dataset-path.")
    add("--dataset-path", help="A file of prompts, in any format that `outrider generate --input` reads.")
    add("--num-prompts", type=int, default=1000, help="A file with fewer is repeated.")
    add("--random-input-len", type=int, default=1024, help="About how many tokens a random prompt has.")
    add("--seed", type=int, default=0, help="Decides the random prompts, or the order of a file's.")
    add("--disable-shuffle", action="store_true", help="Keep the file's order.")
    add("--no-oversample", action="store_true", help="Do not repeat a file.")
    add("--skip-chat-template", action="store_true", help="Give a file's text as it is.")
    add("--enable-multimodal-chat", action="store_true", help="Give messages, for `LLM.chat`.")


def get_samples(args: Namespace, tokenizer: Any) -> list[SampleRequest]:
    """The prompts that the flags ask for. `tokenizer` is Transformers'."""
    count, chance = checks.integer("--num-prompts", args.num_prompts, 1), random.Random(args.seed)
    prompts: list[Any]
    if args.dataset_name == "random" and args.dataset_path is None:
        length = checks.integer("--random-input-len", args.random_input_len, 1)
        ordinary = sorted(set(range(tokenizer.vocab_size)) - set(tokenizer.all_special_ids))
        prompts = [_random_text(tokenizer, chance.choices(ordinary, k=length)) for _ in range(count)]
    elif args.dataset_name in _FROM_FILES and args.dataset_path is not None:
        prompts = [row.messages or row.text for row in read_prompts(Path(args.dataset_path))]
        if not args.disable_shuffle:
            chance.shuffle(prompts)
        prompts = list(islice(prompts if args.no_oversample else cycle(prompts), count))
    else:
        raise InputError(
            f"--dataset-name {args.dataset_name} is not supported {'with' if args.dataset_path else 'without'} "
            "--dataset-path; give --dataset-name custom with the path of a local file, or neither for random prompts",
            "dataset_name",
        )
    return [_sample(prompt, args, tokenizer) for prompt in prompts]


def _random_text(tokenizer: Any, tokens: list[int]) -> str:
    """The text of random tokens takes more of them when it is read again, so it is cut to their number."""
    return tokenizer.decode(tokenizer.encode(tokenizer.decode(tokens), add_special_tokens=False)[: len(tokens)])


def _sample(prompt: Any, args: Namespace, tokenizer: Any) -> SampleRequest:
    messages, text = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, prompt
    if not isinstance(prompt, str) or not (args.skip_chat_template or args.dataset_name == "random"):
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    length = len(tokenizer.encode(text, add_special_tokens=False))
    return SampleRequest(messages if args.enable_multimodal_chat else text, length)
