"""What the names of GGUF files say: their type, their part, and so which of a repository's files to use."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from outrider.errors import CheckpointError

PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)

_TYPE = re.compile(
    r"(?<![a-z0-9])(UD-)?((I|T)?Q\d(_[a-z0-9]+)*|BF16|FP?16|FP?32|(MX|NV)FP4(_MOE)?)(?![a-z0-9])", re.IGNORECASE
)
_SIDE_FILE = re.compile(r"mmproj|imatrix[^-]*$|(^|/)(mtp|eagle3|dflash)-", re.IGNORECASE)
_MOST_LISTED = 40


def type_in(file: str) -> str:
    """The type that a file's name gives, such as Q4_K_M, or else the name."""
    return max(((found.start(), found[0]) for found in _TYPE.finditer(file)), default=(0, file))[1]


def parts_of(name: str) -> list[str]:
    """The names of all parts, given that of any one."""
    if (found := PART.search(name)) is None:
        return [name]
    return [f"{name[: found.start()]}-{part:05}-of-{found[2]}{name[-5:]}" for part in range(1, int(found[2]) + 1)] or [
        name
    ]


def mtp_file(name: str) -> str:
    """Where the converter puts a model's MTP layers, if it stores them apart."""
    return Path(name).with_name("mtp-" + PART.sub(".gguf", Path(name).name)).as_posix()


def choose_file(name: str, files: Collection[str], wanted: str | None) -> str:
    """The one model among a repository's or a folder's files, or the one of the `wanted` type or name."""
    firsts = sorted({parts_of(file)[0] for file in files if file.lower().endswith(".gguf")})
    named = [
        file for file in firsts if wanted and parts_of(wanted)[0].upper() in (file.upper(), Path(file).name.upper())
    ]
    models = fitting = named or [file for file in firsts if not _SIDE_FILE.search(file)] or firsts
    if not models:
        raise CheckpointError(name, "holds no GGUF file of a model; check the name, or leave the type out")
    if wanted is not None and not named:
        plain, dynamic = (
            [file for file in models if type_in(file).upper() == start + wanted.upper()] for start in ("", "UD-")
        )
        fitting = plain or dynamic
    if len(fitting) == 1:
        return fitting[0]
    types = Counter(map(type_in, models))
    choices = [type_in(file) if types[type_in(file)] == 1 else file for file in fitting or models]
    cause = "holds several GGUF models" if fitting else f"has no GGUF file of type {wanted!r}"
    listed = ", ".join(choices[:_MOST_LISTED]) + ", ..." * (len(choices) > _MOST_LISTED)
    raise CheckpointError(
        name, f"{cause}; add a colon and one of {listed}, as in {name.removesuffix(f':{wanted}')}:{choices[0]}"
    )
