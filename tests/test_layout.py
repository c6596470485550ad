"""The rules that keep a change to one test, or to the engine's private parts, from reaching every test file."""

import ast
import re
from collections import Counter

from support.environment import ROOT

TESTS, PACKAGE = ROOT / "tests", ROOT / "src/outrider"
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


def test_a_class_name_has_one_meaning_in_the_source():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")]
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`([\w/]+\.(?:py|h|txt))`", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"))
    files = [path.as_posix() for folder in ("src", "csrc", "tests") for path in (ROOT / folder).rglob("*.*")]
    assert len(named) > 50 and [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
