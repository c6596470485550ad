"""The one place that goes from an `LLM` to its private parts, so that a redesign of those changes one file."""

from copy import copy
from dataclasses import replace

from outrider.distributed.shard_drafters import DrafterSharder


def llm_engine_of(llm):
    return llm._llm_engine


def engine_of(llm):
    return llm_engine_of(llm).engine


def model_of(llm):
    return engine_of(llm).model


def drafter_of(llm):
    return engine_of(llm).drafter


def scheduler_of(llm):
    return engine_of(llm).scheduler


def tokenizer_of(llm):
    return llm_engine_of(llm).tokenizer


def spec_of(llm):
    return llm_engine_of(llm).spec


def loader_of(llm):
    return llm_engine_of(llm).loader


def checkpoint_of(llm):
    return llm_engine_of(llm).checkpoint


def cache_shape_of(llm):
    return llm_engine_of(llm).cache_shape


def drafter_loader_of(llm):
    return llm_engine_of(llm).drafters


def input_processor_of(llm):
    return llm_engine_of(llm).input_processor


def image_processor_of(llm):
    return input_processor_of(llm)._image_processor


def grammar_compiler_of(llm):
    return input_processor_of(llm).rules.constraints._compiler


def seeds_of(llm):
    return llm_engine_of(llm)._seeds


def leader_of(llm):
    return llm_engine_of(llm).builder.shards.leader


def workers_of(llm):
    return leader_of(llm).worker_group.processes


def rank_stats_of(llm):
    return leader_of(llm).rank_stats(model_of(llm))


def router_of(llm):
    return llm_engine_of(llm).replicas.router


def replica_processes_of(llm):
    return llm_engine_of(llm).replicas.manager.worker_group.processes


def drafting(llm, names, shape=None, num_pages=None):
    """Another LLM on the same weights and workers, with some of its drafters."""
    runner, other = copy(llm_engine_of(llm)), copy(llm)
    plan = runner.drafters.select([str(name) for name in names])
    plan.speculation = replace(plan.speculation, shape=shape)
    runner.builder = copy(runner.builder)
    runner.builder.memory = replace(runner.builder.memory, num_pages=num_pages or 64, num_window_pages=0)
    other._llm_engine = runner.with_drafters(plan)
    return other


def divide_drafters_by(llm, options):
    """Drafters that load from now on are split among the ranks as these options say."""
    shards = llm_engine_of(llm).builder.shards
    shards._sharder = DrafterSharder(options, shards._shard, shards._part)
