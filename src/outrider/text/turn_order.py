"""Merges and adds turns where a chat template would refuse their order, or drop one of them.

What becomes of a message depends on those before it, so a conversation keeps its earlier tokens as it grows.
"""

from itertools import groupby, takewhile

from outrider.text.messages import Part, Turn, parts_of, reasoning_of, text_part
from outrider.text.template_probe import TemplateProbe

INSTRUCTING_ROLES = ("system", "developer")


def order_turns(messages: list[Turn], probe: TemplateProbe, continues_last: bool) -> list[Turn]:
    head = list(takewhile(lambda message: message["role"] in INSTRUCTING_ROLES, messages))
    turns = _place_late_instructions(messages[len(head) :], probe)
    if len(head) > 1 and not probe.keeps(head[0]["role"], head[1]["role"], "user"):
        head = [_merged(head)]
    if not turns:
        return head if probe.keeps(head[0]["role"]) else [_merged(head) | {"role": "user"}]
    if turns[0]["role"] in ("assistant", "tool") and not _may_open(head, turns, probe):
        turns.insert(0, {"role": "user", "content": ""})
    turns = _alternate(turns, probe)
    for turn in turns[:-1] if continues_last else turns:
        is_empty = turn["role"] == "assistant" and "tool_calls" not in turn and not parts_of(turn)
        if is_empty and not probe.takes_empty_answer:
            turn["content"] = " "
    if head and (index := _carrier_of_instructions(head[0]["role"], turns, probe)) is not None:
        turns[index] = _merged([*head, turns[index]]) | {"role": "user"}
        return turns
    return head + turns


def _may_open(head: list[Turn], turns: list[Turn], probe: TemplateProbe) -> bool:
    """Whether the template takes a first turn that is not the user's, as in a history whose start was cut off."""
    opening = ["call", "tool", "assistant"] if "tool_calls" in turns[0] else [turns[0]["role"]]
    if any(turn["role"] == "user" for turn in turns):
        return probe.keeps(*opening, "user")
    return probe.keeps(*(message["role"] for message in head[:1]), *opening)


def _place_late_instructions(turns: list[Turn], probe: TemplateProbe) -> list[Turn]:
    """A late system message that the template cannot keep in place joins the user's turn or the result beside it.

    A user's turn of its own would make many templates drop the reasoning of the calls before it.
    """
    groups: list[list[Turn]] = []
    awaits_user = False
    for turn in turns:
        role = turn["role"]
        if role in INSTRUCTING_ROLES and not probe.keeps("system", "user", "assistant", role, "user"):
            if groups[-1][0]["role"] not in ("user", "tool"):
                groups.append([{"role": "user"}])
                awaits_user = True
            groups[-1].append(turn)
            continue
        if not (awaits_user and role == "user"):
            groups.append([])
        groups[-1].append(turn)
        awaits_user = False
    return [_merged(group) for group in groups]


def _alternate(turns: list[Turn], probe: TemplateProbe) -> list[Turn]:
    ordered: list[Turn] = []
    for role, same in groupby(turns, lambda turn: turn["role"]):
        run = list(same)
        if role == "user":
            if len(run) > 1 and not probe.keeps("user", "user"):
                run = [_merged(run)]
            is_unanswered = ordered and (ordered[-1]["role"] == "tool" or "tool_calls" in ordered[-1])
            if is_unanswered and _needs_answer_after_calls(probe):
                ordered.append({"role": "assistant", "content": ""})
        elif role == "assistant" and len(run) > 1 and not probe.keeps("user", "assistant", "assistant", "user"):
            run = [_merged(run)]
        ordered += run
    return ordered


def _needs_answer_after_calls(probe: TemplateProbe) -> bool:
    calling = ("user", "call", "tool")
    return not probe.keeps(*calling, "user") and probe.keeps(*calling, "assistant", "user")


def _carrier_of_instructions(role: str, turns: list[Turn], probe: TemplateProbe) -> int | None:
    """The user's turn that must hold the system message, if the template would drop it."""
    questions = [index for index, turn in enumerate(turns) if turn["role"] == "user"]
    if not questions:
        return None
    if not probe.keeps(role, "user"):
        return questions[0]
    # Mistral Nemo's template writes it into the last user's turn, but only while nothing follows that turn.
    return questions[-1] if turns[-1]["role"] != "user" and not probe.keeps(role, "user", "assistant") else None


def _merged(turns: list[Turn]) -> Turn:
    """One turn in the first one's role, with an empty line between the texts."""
    if len(turns) == 1:
        return turns[0]
    runs: list[list[str] | Part] = []  # The pieces of a text, or an image.
    for turn in turns:
        for index, part in enumerate(parts_of(turn)):
            if "text" not in part:
                runs.append(part)
            elif runs and isinstance(last := runs[-1], list):
                last += ["\n" if index else "\n\n", part["text"]]
            else:
                runs.append([part["text"]])
    merged = turns[0] | {"content": [text_part("".join(run)) if isinstance(run, list) else run for run in runs]}
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    if thoughts := [str(thought) for turn in turns if (thought := reasoning_of(turn))]:
        merged |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "\n\n".join(thoughts))
    return merged
