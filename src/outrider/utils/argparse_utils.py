"""The argument parser that scripts written for vLLM import."""

import re
import sys
from argparse import ArgumentParser
from typing import Any

__all__ = ["FlexibleArgumentParser"]


class FlexibleArgumentParser(ArgumentParser):
    """An `ArgumentParser` that also reads `--max_tokens` as `--max-tokens`."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = list(sys.argv[1:] if args is None else args)
        end = words.index("--") if "--" in words else len(words)
        words[:end] = [re.sub(r"^--[\w-]+(?==|$)", self._spelling, word) for word in words[:end]]
        return super().parse_known_args(words, namespace)

    def _spelling(self, flag: re.Match[str]) -> str:
        return flag[0] if flag[0] in self._option_string_actions else flag[0].replace("_", "-")
