"""Runs a reply parser over a text, whole and in pieces, and counts the work that a function does."""

import cProfile

from outrider.text.replies import CallArguments, CallStart, Content, Reasoning


def joined(events):
    calls = []
    for event in events:
        if isinstance(event, CallStart):
            assert event.index == len(calls)
            calls.append((event.name, ""))
        elif isinstance(event, CallArguments):
            assert event.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + event.text)
    reasoning, content = ("".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Content))
    return reasoning, content, calls


def parse(form, pieces, prompt, tools, **options):
    parser = form.parser(prompt, tools, **options)
    return joined([event for piece in pieces for event in parser.feed(piece)] + parser.finish())


def parse_every_way(form, text, prompt, tools, *, splits=True, **options):
    """The reasoning, content and calls. They must be the same letter by letter and, with `splits`, in two parts."""
    whole = parse(form, [text], prompt, tools, **options)
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text) * splits))]:
        assert parse(form, pieces, prompt, tools, **options) == whole, pieces
    return whole


def num_calls(function, *arguments):
    """The Python and C functions that `function` calls: a measure of its work that no other process disturbs."""
    profile = cProfile.Profile()
    profile.runcall(function, *arguments)
    return sum(entry.callcount for entry in profile.getstats())
