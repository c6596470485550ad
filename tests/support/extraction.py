"""Rows for `outrider extract`, and readers of what it writes."""

import pyarrow as pa
from safetensors.torch import load_file

from support.commands import user


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


ROWS = [
    {"messages": [user("Hi"), assistant("Hello there"), user("And then?"), assistant("That is it")]},
    {"prompt": "What is this for, and who is it for?"},
    {"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because"}]},
    {"prompt": "Go on"},
    {"messages": [user("One"), assistant("Two"), user("Three")]},
]


def table_of(folder):
    return pa.ipc.open_stream((folder / "data-00000-of-00001.arrow").read_bytes()).read_all()


def shard(folder, row):
    return folder / "hidden_states" / f"hs_{row}.safetensors"


def contents(folder):
    states = [load_file(shard(folder, row))["hidden_states"].tolist() for row in range(len(ROWS))]
    return table_of(folder).to_pylist(), states
