"""What a user gets from a model and some options: `llm.info`, `outrider info` and the line at start-up."""

import logging
from typing import Any

from outrider.config import EngineOptions
from outrider.drafters.loader import UNIVERSAL
from outrider.llm.build import ModelSetup, choose_engine_device, may_fall_back, memory_needs, plan_with_default
from outrider.llm.memory import GpuBudget, checked_max_model_len, memory_report
from outrider.models.loader import NativeLoader
from outrider.ops import select_ops
from outrider.ops.devices import CPU, USE_CPU, GpuError, named_back_end, uses_cpu_ops
from outrider.ops.threads import default_threads
from outrider.text.replies import ReplyFormat

_log = logging.getLogger("outrider")


def describe(
    setup: ModelSetup, max_model_len: int, caches_prefixes: bool, threads: int, reply_format: ReplyFormat | None = None
) -> dict[str, Any]:
    """The value of `llm.info`. docs/python.md explains its keys."""
    reply_format = reply_format or ReplyFormat.detect(setup.checkpoint.tokenizer_folder)
    has_triton = not uses_cpu_ops(setup.device) and named_back_end()[0] != "reference"
    return {
        "model_impl": "native" if isinstance(setup.loader, NativeLoader) else "transformers",
        "exact": setup.why_inexact is None,
        "weights": setup.weights_name,
        "kernels": "triton" if has_triton else select_ops(setup.weight_type).name,
        "threads": threads,
        "drafters": setup.drafters.names,
        "trees": setup.cache_shape.branches,
        "prefix_cache": caches_prefixes,
        "max_model_len": max_model_len,
        "tool_parser": reply_format.tool_parser_name,
        "reasoning_parser": reply_format.reasoning_parser_name,
    }


def report(options: EngineOptions) -> dict[str, Any]:
    """What `outrider info` shows. It needs only the config, and describes a model that is too large as well."""
    return _report(ModelSetup(options, choose_engine_device(options)))


def _report(setup: ModelSetup) -> dict[str, Any]:
    options = setup.options
    needs = memory_needs(options, setup.device, setup.loader, setup.weight_type, setup.cache_shape, setup.drafters)
    length, caches, why_no_fit = (
        checked_max_model_len(options, needs.max_positions),
        options.enable_prefix_caching,
        None,
    )
    try:
        needs, budget = plan_with_default(options, needs, setup.device, setup.drafters)
        if setup.device.type == "cuda":
            budget = GpuBudget(options, setup.device, setup.spec, needs, setup.drafters.weight_bytes).estimated()
        length, caches = budget.max_model_len, caches and (budget.num_saved_states > 0 or not needs.saved_state_bytes)
    except GpuError as error:
        if may_fall_back(options):
            _log.warning("it would run on the CPU: %s", error)
            return _report(ModelSetup(options, CPU))
        why_no_fit = f"{error}; or {USE_CPU}"
    except ValueError as error:
        why_no_fit = str(error)
    return {
        **describe(setup, length, caches and setup.cache_shape.shares, options.threads or default_threads()),
        "drafter_to_download": None if UNIVERSAL in setup.drafters.names else setup.drafters.default,
        "why_inexact": setup.why_inexact,
        "memory": memory_report(options, needs, setup.device, length),
        "why_no_fit": why_no_fit,
        "format_version": 1,
    }


def one_line(info: dict[str, Any]) -> str:
    way = "Native decoder" if info["model_impl"] == "native" else "Transformers' modules"
    drafts = (
        f"{' + '.join(info['drafters'])} in {'trees' if info['trees'] else 'chains'}" if info["drafters"] else "none"
    )
    parts = [
        f"{way}, {'bit-identical' if info['exact'] else 'equal up to rounding'}",
        f"{info['weights']} on {info['kernels']}"
        + f" with {info['threads']} threads" * (info["kernels"] != "triton" and info["threads"] > 1),
        f"drafter {drafts}",
        *["no prefix cache"] * (not info["prefix_cache"]),
        *(f"{kind} parser {name}" for kind in ("tool", "reasoning") if (name := info[f"{kind}_parser"])),
    ]
    return "; ".join(parts) + "."
