"""The rules that keep a change to one test, or to the engine's private parts, from reaching every test file."""

import ast
import re

from support.environment import ROOT

TESTS = ROOT / "tests"
SOURCES = {path.relative_to(TESTS).as_posix(): path.read_text(encoding="utf-8") for path in TESTS.rglob("*.py")}


def imported_by(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_file_imports_a_test_file_or_conftest():
    imports = [(name, module) for name, source in SOURCES.items() for module in imported_by(source)]
    assert [(name, module) for name, module in imports if re.search(r"(^|\.)(test_|conftest\b)", module)] == []


def test_one_file_reaches_inside_an_llm():
    reaching = [name for name, source in SOURCES.items() if re.search(r"\._(runner|llm_engine)\b", source)]
    assert reaching == ["support/internals.py"]


def test_every_helper_is_in_support():
    """This also bars `__init__.py`, with which a folder such as cuda/ would hide the installed package of that name."""
    others = {name for name in SOURCES if not re.search(r"^support/|(^|/)test_\w+\.py$", name)}
    assert others == {"conftest.py", "samples/make.py"}
