"""`LLM`, the Python interface, and the progress bar that it and the commands show."""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from time import perf_counter
from typing import Any, Self

from outrider.config import SamplingParams, checks
from outrider.errors import InputError
from outrider.llm.base import BaseLLM, snapshot
from outrider.llm.input_processor import Messages, Prompt
from outrider.llm.output_processor import Generation
from outrider.outputs import RequestOutput

_Params = SamplingParams | Sequence[SamplingParams] | None


class LLM(BaseLLM):
    """A model with its drafter, cache and scheduler. Calls from several threads share its batches.

    Args:
        model: A Hub id, a folder, a GGUF file, or `OWNER/REPO:TYPE` for a GGUF file on the Hub.
        **options: `drafter`, `quantization`, `dtype`, `max_model_len` and the others in docs/python.md.

    Bad input, here or in any method, raises a `ValueError` that names the field and the remedy.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(model, **options)
        self._llm_engine.grow_cache_on_demand()
        with progress_bar("Loading") as progress:
            self._llm_engine.load(progress)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: _Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continue a string, a `{"prompt_token_ids": [...]}`, or a list of them. No chat template is applied.

        `sampling_params` is one for all prompts or one for each. `use_tqdm=False` hides the progress bar.
        """
        items = prompts if isinstance(prompts, list | tuple) else [prompts]
        return self._complete(self._llm_engine.prepare, items, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_content_format: str = "auto",
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them. The template's options are Transformers'.

        `tools` are shown to the model, in OpenAI's form. A call comes back as text, in the model's own format.
        """
        checks.choice("chat_template_content_format", chat_template_content_format, ["auto"])
        if tools is not None:
            chat_template_kwargs = _with_tools(chat_template_kwargs, tools)

        def prepare(conversation: Messages, params: SamplingParams) -> Generation:
            return self._llm_engine.prepare_chat(
                conversation,
                params,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template=chat_template,
                chat_template_kwargs=chat_template_kwargs,
            )

        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        return self._complete(prepare, messages if several else [messages], sampling_params, use_tqdm)

    def stream(
        self, prompt: Prompt | Messages, sampling_params: SamplingParams | None = None
    ) -> Generator[str, None, None]:
        """Yield the answer to a prompt or a conversation as it is accepted. Closing the generator aborts it.

        No piece splits a character or holds part of a stop string.
        """
        self._llm_engine.check_open()
        [params] = _one_each(sampling_params, 1)
        for name, given in (
            ("n above 1", params.n > 1),
            ("logprobs", params.logprobs is not None),
            ("prompt_logprobs", params.prompt_logprobs is not None),
            ("trace", params.trace),
            ("hidden_state_layers", params.hidden_state_layers is not None),
        ):
            if given:
                raise ValueError(f"stream yields the text of one answer, so {name} would be lost; use generate or chat")
        if isinstance(prompt, str | Mapping):
            return self._stream(self._llm_engine.prepare(prompt, params))
        return self._stream(self._llm_engine.prepare_chat(prompt, params))

    def close(self) -> None:
        """Free the weights and the cache. Later calls are refused."""
        self._llm_engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stream(self, generation: Generation) -> Generator[str, None, None]:
        with self._counting([generation]), closing(self._llm_engine.stream(generation)) as steps:
            for pieces in steps:
                if pieces:
                    yield "".join(piece.text for piece in pieces)
        generation.result()  # raises if the answer ended in an error

    @contextmanager
    def _counting(self, generations: Sequence[Generation]) -> Iterator[None]:
        try:
            yield
        finally:
            self._totals.add(generations)

    def _complete(
        self, prepare: Callable[[Any, SamplingParams], Generation], items: Sequence[Any], given: _Params, show: bool
    ) -> list[RequestOutput]:
        arrival = perf_counter()
        self._llm_engine.check_open()
        generations = []
        for index, (item, params) in enumerate(zip(items, _one_each(given, len(items)), strict=True)):
            try:
                generations.append(prepare(item, params))
            except ValueError as error:
                if len(items) == 1:
                    raise
                raise InputError(f"prompt {index}: {error}", getattr(error, "field", None)) from None
        results: dict[Generation, RequestOutput] = {}
        with (
            progress_bar("Generating", enabled=show and len(items) > 1) as progress,
            self._counting(generations),
            closing(self._llm_engine.run(generations, arrival=arrival)) as steps,
        ):
            progress(0, len(items))
            for finished in steps:
                if finished:  # An answer that failed raises here, which aborts the others.
                    results.update((generation, generation.result()) for generation in finished)
                    progress(len(results), len(items))
        return [results[generation] for generation in generations]


def _one_each(given: _Params, count: int) -> Sequence[SamplingParams]:
    """Snapshots of the given parameters. Prompts that shared one object share one snapshot."""
    if given is None or isinstance(given, SamplingParams):
        return [snapshot(given or SamplingParams())] * count
    if not isinstance(given, list | tuple) or not all(isinstance(params, SamplingParams) for params in given):
        raise ValueError("sampling_params must be a SamplingParams, or a list with one for each prompt")
    if len(given) != count:
        raise ValueError(f"sampling_params has {len(given)} entries for {count} prompts; give one, or one for each")
    snapshots = {key: snapshot(params) for key, params in {id(params): params for params in given}.items()}
    return [snapshots[id(params)] for params in given]


def _with_tools(variables: Mapping[str, Any] | None, tools: object) -> dict[str, Any]:
    listed = checks.items("tools", tools, "a list of tools")
    if not all(isinstance(tool, Mapping) for tool in listed):
        raise checks.invalid("tools", "a list of dicts such as {'type': 'function', 'function': {'name': ...}}", tools)
    if variables is not None and not isinstance(variables, Mapping):
        raise checks.invalid("chat_template_kwargs", "a dict", variables)
    if variables and variables.get("tools") is not None:
        raise InputError("tools is also in chat_template_kwargs; give it once", "tools")
    return {**(variables or {}), **({"tools": list(listed)} if listed else {})}


@contextmanager
def progress_bar(description: str, *, enabled: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Yields a function of (done, total). On a terminal, a bar shows on standard error from its first call."""
    if not (enabled and sys.stderr is not None and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    # No refresh thread: it would take a core from the kernels.
    bar = progress.Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False
    )
    task = bar.add_task(description)

    def update(done: int, total: int) -> None:
        bar.start()
        bar.update(task, completed=done, total=total, refresh=True)

    try:
        yield update
    finally:
        bar.stop()
