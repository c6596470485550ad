"""A worker reads calls from its input and writes replies to its output, as one line of JSON each."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

Reply = dict[str, Any]


def serve(make: Callable[..., Any]) -> None:
    """The first line holds the arguments of `make`, and each later one names a method of the result."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines print
    engine = make(**json.loads(sys.stdin.readline()))
    print(json.dumps({"version": engine.version}), file=replies, flush=True)
    for line in sys.stdin:
        call = json.loads(line)
        print(json.dumps(getattr(engine, call.pop("method"))(**call)), file=replies, flush=True)
