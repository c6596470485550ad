"""Have agent clients finish a tool task against a running server. It exits with 1 if one fails.

python scripts/check_agents.py http://127.0.0.1:8000

The task has two rounds, a call and the answer from its result. With --chained, a second call depends on the first.
Each client is given only the address, the key and the model's name. OpenAI's Agents SDK runs if it is installed.
"""

import argparse
import asyncio
import json
import os
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, NamedTuple

import anthropic
import openai

ORDER, PARCEL, CITY = "4821", "ZX-77", "Tromso"
INSTRUCTIONS = "You work at a shop's help desk. Use the tools, one call at a time, and never guess their results."
QUESTIONS = {
    False: f"track parcel {PARCEL}. Which city is it in?",
    True: f"find the parcel of order {ORDER}, then track that parcel. Which city is it in?",
}
TOOLS = {
    "find_parcel": ("order_id", "Give the id of the parcel that holds an order."),
    "track_parcel": ("parcel_id", "Give the city that a parcel is in now."),
}
MAX_TURNS = 6
TIMEOUT = 3600

Object = dict[str, Any]


class Turn(NamedTuple):
    num_prompt_tokens: int
    num_cached_tokens: int
    num_answer_tokens: int


@dataclass
class Task:
    """One run of the task. Its ticket is its own, so that no other run leaves its conversation in the cache."""

    url: str
    key: str
    model: str
    stream: bool
    chained: bool = False
    ticket: int = field(default_factory=lambda: random.randrange(10**5, 10**6))
    turns: list[Turn] = field(default_factory=list)
    answered: set[str] = field(default_factory=set)

    @property
    def question(self) -> str:
        return f"Ticket {self.ticket}: {QUESTIONS[self.chained]}"

    def call(self, name: str, arguments: Object | str) -> str:
        value = str((json.loads(arguments) if isinstance(arguments, str) else arguments).get(TOOLS[name][0]))
        wanted, result = (ORDER, {"parcel_id": PARCEL}) if name == "find_parcel" else (PARCEL, {"city": CITY})
        if value != wanted:
            return json.dumps({"error": f"{value} is unknown"})
        self.answered.add(name)
        return json.dumps(result)

    def openai_client(self) -> openai.OpenAI:
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key, timeout=TIMEOUT, max_retries=0)


def functions(schema_key: str) -> list[Object]:
    return [
        {
            "name": name,
            "description": description,
            schema_key: {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]},
        }
        for name, (key, description) in TOOLS.items()
    ]


def openai_chat(task: Task) -> str:
    messages: list[Any] = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": task.question}]
    tools = [{"type": "function", "function": function} for function in functions("parameters")]
    options: Object = {"model": task.model, "messages": messages, "tools": tools}
    with task.openai_client() as client:
        for _ in range(MAX_TURNS):
            if task.stream:
                with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
                    reply: Any = stream.get_final_completion()
            else:
                reply = client.chat.completions.create(**options)
            message, usage = reply.choices[0].message, reply.usage
            num_cached = usage.prompt_tokens_details.cached_tokens
            task.turns.append(Turn(usage.prompt_tokens, num_cached, usage.completion_tokens))
            if not message.tool_calls:
                return message.content or ""
            messages.append(message)
            for call in message.tool_calls:
                result = task.call(call.function.name, call.function.arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return ""


def responses_turn(usage: Any) -> Turn:
    return Turn(usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens)


def openai_responses(task: Task) -> str:
    tools = [{"type": "function"} | function for function in functions("parameters")]
    options: Object = {"model": task.model, "instructions": INSTRUCTIONS, "tools": tools, "input": task.question}
    with task.openai_client() as client:
        for _ in range(MAX_TURNS):
            if task.stream:
                with client.responses.stream(**options) as stream:
                    reply: Any = stream.get_final_response()
            else:
                reply = client.responses.create(**options)
            task.turns.append(responses_turn(reply.usage))
            if not (calls := [item for item in reply.output if item.type == "function_call"]):
                return reply.output_text
            options["previous_response_id"] = reply.id
            options["input"] = [
                {
                    "type": "function_call_output",
                    "call_id": call.call_id,
                    "output": task.call(call.name, call.arguments),
                }
                for call in calls
            ]
    return ""


def anthropic_messages(task: Task) -> str:
    messages: list[Any] = [{"role": "user", "content": task.question}]
    options: Object = {"model": task.model, "system": INSTRUCTIONS, "messages": messages, "max_tokens": 2048}
    options["tools"] = functions("input_schema")
    with anthropic.Anthropic(base_url=task.url, api_key=task.key, timeout=TIMEOUT, max_retries=0) as client:
        for _ in range(MAX_TURNS):
            if task.stream:
                with client.messages.stream(**options) as stream:
                    reply: Any = stream.get_final_message()
            else:
                reply = client.messages.create(**options)
            num_cached = reply.usage.cache_read_input_tokens
            task.turns.append(Turn(reply.usage.input_tokens + num_cached, num_cached, reply.usage.output_tokens))
            if reply.stop_reason != "tool_use":
                return "".join(block.text for block in reply.content if block.type == "text")
            results = [
                {"type": "tool_result", "tool_use_id": block.id, "content": task.call(block.name, block.input)}
                for block in reply.content
                if block.type == "tool_use"
            ]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return ""


def agents_sdk(task: Task) -> str:
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"  # It would send each run to OpenAI.
    import agents

    @agents.function_tool(description_override=TOOLS["find_parcel"][1])
    def find_parcel(order_id: str) -> str:
        return task.call("find_parcel", {"order_id": order_id})

    @agents.function_tool(description_override=TOOLS["track_parcel"][1])
    def track_parcel(parcel_id: str) -> str:
        return task.call("track_parcel", {"parcel_id": parcel_id})

    async def run() -> Any:
        async with openai.AsyncOpenAI(base_url=f"{task.url}/v1", api_key=task.key, timeout=TIMEOUT) as client:
            # A bare name with a slash would be read as a provider's prefix.
            model = agents.OpenAIResponsesModel(task.model, client)
            agent = agents.Agent("desk", instructions=INSTRUCTIONS, tools=[find_parcel, track_parcel], model=model)
            if not task.stream:
                return await agents.Runner.run(agent, task.question, max_turns=MAX_TURNS)
            streamed = agents.Runner.run_streamed(agent, task.question, max_turns=MAX_TURNS)
            async for _ in streamed.stream_events():
                pass
            return streamed

    agents.set_tracing_disabled(True)
    result = asyncio.run(run())
    task.turns += [responses_turn(response.usage) for response in result.raw_responses]
    return str(result.final_output)


CLIENTS: dict[str, Callable[[Task], str]] = {
    "chat": openai_chat,
    "responses": openai_responses,
    "anthropic": anthropic_messages,
    "agents": agents_sdk,
}


def attempt(name: str, task: Task) -> Object:
    """`cached` is the share of earlier prompts and answers that next turns found. `cached_prompts` omits answers."""
    try:
        answer = CLIENTS[name](task)
    except Exception as error:  # One client's failure must not hide the others' results.
        answer = f"{type(error).__name__}: {error}"
    pairs = list(zip(task.turns, task.turns[1:], strict=False))

    def share(size: Callable[[Turn], int]) -> float | None:
        found = sum(min(later.num_cached_tokens, size(earlier)) for earlier, later in pairs)
        return found / sum(size(earlier) for earlier, _ in pairs) if pairs else None

    return {
        "client": name,
        "stream": task.stream,
        "passed": task.answered >= set(TOOLS if task.chained else ["track_parcel"])
        and CITY in answer.replace("ø", "o"),
        "turns": task.turns,
        "cached": share(lambda turn: turn.num_prompt_tokens + turn.num_answer_tokens),
        "cached_prompts": share(lambda turn: turn.num_prompt_tokens),
        "answer": answer,
    }


def show(row: Object) -> None:
    cached = "" if row["cached"] is None else f", {row['cached']:.1%} cached ({row['cached_prompts']:.1%} of prompts)"
    name = f"{row['client']}, {'streamed' if row['stream'] else 'whole'}"
    verdict = "passed" if row["passed"] else "FAILED"
    print(f"{name:<20} {verdict} in {len(row['turns'])} turns{cached}: {row['answer'][:120]!r}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url", help="the server's http:// address; a key is read from OUTRIDER_API_KEY")
    parser.add_argument("--client", action="append", choices=list(CLIENTS), help="run only this one; may repeat")
    parser.add_argument("--chained", action="store_true", help="ask for two calls in turn")
    parser.add_argument("--json", action="store_true", help="print one JSON list")
    arguments = parser.parse_args()
    url, key = arguments.url.rstrip("/").removesuffix("/v1"), os.environ.get("OUTRIDER_API_KEY", "none")
    with Task(url, key, "", False).openai_client() as client:
        model = client.models.list().data[0].id
    names = arguments.client or list(CLIENTS)
    if not arguments.client and find_spec("agents") is None:
        names.remove("agents")
        print("The Agents SDK is left out; pip install openai-agents adds it.", file=sys.stderr)
    rows = []
    for name in names:
        for stream in (False, True):
            rows.append(attempt(name, Task(url, key, model, stream, arguments.chained)))
            if not arguments.json:
                show(rows[-1])
    if arguments.json:
        print(json.dumps(rows))
    sys.exit(not all(row["passed"] for row in rows))


if __name__ == "__main__":
    main()
