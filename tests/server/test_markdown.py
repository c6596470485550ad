"""The tree that the page draws an answer from."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.server import markdown
from outrider.server.api_errors import ApiError
from outrider.server.markdown import parse_markdown


@pytest.fixture(autouse=True)
def any_machines_speed(monkeypatch):
    monkeypatch.setattr(markdown, "MAX_CPU_SECONDS", 60)


def spelled(node):
    if isinstance(node, list):
        return node[0]
    extras = "".join(f" {node[name]}" for name in ("href", "start", "align", "language") if node.get(name))
    return f"{{{node['tag']}{extras}:{''.join(map(spelled, node['children']))}}}"


def leaves(nodes):
    return [leaf for node in nodes for leaf in ([node] if isinstance(node, list) else leaves(node["children"]))]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("a\n*b* ~~c~~ \\* &lt;", "{p:a\n{em:b} {s:c} * <}"),
        ("3. a\n   - b\n\n---", "{ol 3:{li:a{ul:{li:b}}}}{hr:}"),
        ("```c++ x\n<a>\n\n  b", "{pre c++:<a>\n\n  b}"),
        ("|a|b|\n|:-:|-|\n|c\\|d|", "{table:{thead:{tr:{th center:a}{th:b}}}{tbody:{tr:{td center:c|d}{td:}}}}"),
        ("<script>a</script>\n\n<b>c", "{p:<script>a</script>}{p:<b>c}"),
        ("![a](http://e.org/a.png) [b](/metrics)", "{p:{a http://e.org/a.png:a} {span:b}}"),
        ("[a](javascript:b) ![c](data:image/png;base64,AA)", "{p:[a](javascript:b) {span:c}}"),
        ("(see http://e.org/a_(b)).", "{p:(see {a http://e.org/a_(b):http://e.org/a_(b)}).}"),
        ("[http://e.org](http://f.org)", "{p:{a http://f.org:http://e.org}}"),
        ("[1]: http://e.org", "{p:[1]: {a http://e.org:http://e.org}}"),
        ("", ""),
    ],
)
def test_elements(source, expected):
    assert "".join(map(spelled, parse_markdown(source))) == expected


@pytest.mark.parametrize(
    "marked",
    [
        "1. ^1\n2. ^2^\n   ^2",
        "```a\n^a\n^a\n```\n^a",
        "> ```\n> ^>\n> ```",
        "[^a](http://e.org/a)^a",
        "^😀\r\n\r\n# ^😀 **^😀**",
        "|^a|^a|\n|-|-|\n|^-|^a|",
        "^a^&amp;^a",
        "`^a b`^ a^\n^a",
    ],
)
def test_each_text_has_its_position(marked):
    """A caret stands before each piece of text, which its neighbouring markup repeats."""
    parts = marked.split("^")
    positions = [len("".join(parts[:i])) for i in range(1, len(parts))]
    assert [position for _, position in leaves(parse_markdown("".join(parts)))] == positions


SYNTAX = (
    "\n",
    "\r",
    " ",
    "    ",
    "\t",
    "\0",
    "a",
    "```",
    "1. ",
    "- ",
    "|-|",
    "](",
    "http://e",
    "&lt;",
    *"*`>|[]()!#\\<=",
)


@settings(max_examples=150, deadline=None)
@given(st.lists(st.sampled_from(SYNTAX), max_size=30).map("".join))
def test_any_text_parses(source):
    blocks = parse_markdown(source)
    assert all(0 <= position <= len(source) for _, position in leaves(blocks))
    assert [block["at"] for block in blocks] == sorted(block["at"] for block in blocks)


@pytest.mark.parametrize("source", ["> " * 150 + "a", "*a " * 100 + "a* " * 100])
def test_deep_nesting_is_refused_and_not_dropped(source):
    with pytest.raises(ApiError, match="nested"):
        parse_markdown(source)


def test_a_costly_text_is_refused(monkeypatch):
    monkeypatch.setattr(markdown, "MAX_CPU_SECONDS", 0.01)
    with pytest.raises(ApiError, match="too long"):
        parse_markdown(("|a" * 250 + "\n" + "|-" * 250 + "\n" + "a\n" * 250 + "\n") * 100)
