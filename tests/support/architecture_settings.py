"""The sizes of the tiny checkpoints: values by config attribute, then exceptions by model type."""

from typing import Any

LAYERS = 4
SLIDING, FULL, LINEAR, INDEXED = "sliding_attention", "full_attention", "linear_attention", "indexed_attention"

_ATTRIBUTES = {
    0: "pad_token_id num_mtp_layers num_nextn_predict_layers",
    1: """bos_token_id decoder_start_token_id first_k_dense_replace num_dense_layers n_shared_experts topk_group
        indexer_kv_heads""",
    2: """eos_token_id forced_eos_token_id num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_k
        moe_topk moe_top_k top_k_experts n_group n_groups mamba_n_groups linear_num_key_heads max_window_layers
        o_groups indexer_compress_ratio index_compression index_topk_blocks n_layers_per_attn_res_block
        heads_per_ngram split_ngram_parts""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads
        num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads linear_num_value_heads
        linear_num_heads index_block_size""",
    # With few indexer heads many scores are exactly zero after the ReLU, and top-k breaks such ties arbitrarily.
    16: """index_n_heads index_num_heads indexer_n_heads head_dim swa_head_dim d_head dim_head kv_channels
        attention_head_size qk_nope_head_dim index_head_dim indexer_head_dim linear_head_dim linear_key_head_dim
        mamba_d_head mamba_head_dim hidden_size_per_layer_input hc_lowrank o_lora_rank router_hidden_size
        query_pre_attn_scalar rel_extent""",
    8: """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size keep_window_size
        local_attention_window_len index_topk indexer_budget floor_scale log_scaling_n_floor num_experts
        num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads
        mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size time_step_rank mamba_dt_rank adapter_rank
        laurel_rank gated_norm_rank loop_gate_rank d_rel""",
    12: "v_head_dim",
    24: "linear_value_head_dim",
    32: """kv_lora_rank moe_intermediate_size expert_ffn_hidden_size embedding_size input_embedding_size
        output_embedding_size pronunciation_embed_dim shape_embed_dim prompt_mid_dim""",
    48: """q_lora_rank shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size""",
    64: "hidden_size n_embd d_model emb_dim embed_dim embedding_dim lru_width word_embed_proj_dim out_hidden_size",
    96: """intermediate_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff d_ff
        feed_forward_size""",
    320: """vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input pronunciation_vocab_size
        shape_vocab_size ngram_vocab_size_base encoder_hash_byte_group_vocab""",
    512: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length",
}
SIZES: dict[str, Any] = {name: size for size, names in _ATTRIBUTES.items() for name in names.split()}
SIZES |= dict.fromkeys(
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_decoder_layers"), LAYERS
)
# The cache of a decoder half takes its depth from the encoder.
SIZES |= {"encoder_layers": LAYERS, "num_encoder_layers": LAYERS}
SIZES |= {"is_decoder": True, "use_mamba_kernels": False}

# In place of each width above, one that is no multiple of a vector's 4, 8 or 16 lanes, or of a group of 64.
_ODD_WIDTHS = {12: 14, 16: 18, 24: 22, 32: 30, 48: 42, 96: 90, 320: 317}
ODD_SIZES = {name: _ODD_WIDTHS[size] for name, size in SIZES.items() if size in _ODD_WIDTHS}
ODD_SIZES |= {name: 72 for name, size in SIZES.items() if size == 64}  # four heads of 18
ODD_SIZES |= dict.fromkeys(("mamba_d_state", "state_size", "ssm_state_size"), 7) | {"qk_rope_head_dim": 6}

# These apply only where the feature is on by default.
LIMITS = {
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 5.0,
    "logits_soft_cap": 5.0,
    "output_logit_soft_cap": 5.0,
    "gate_soft_cap": 3.0,
    "swiglu_limit": 1.5,
    "mlp_gate_softcap": 1.5,
    "mlp_up_softcap": 2.5,
    "qk_l2_clip_threshold": 4.0,
    "rel_l2_clip_threshold": 2.5,
}

# Vision and audio towers have to load, but never run.
TOWER_SIZES = dict.fromkeys(("num_hidden_layers", "depth", "num_blocks", "conf_num_hidden_layers", "num_layers"), 1)
TOWER_SIZES |= dict.fromkeys(
    ("nemo_conv_channels", "downsample_hidden_size", "adapter_in_dim", "adapter_input_size", "adapter_out_dim"), 64
)

# Gemma 3n's vision tower needs timm and cannot be made small.
STAND_INS = {"gemma3n": "gemma3n_text"}

_HYBRID = {"layer_types": [LINEAR, FULL, LINEAR, FULL]}
_SHARED_KV = {"layer_types": [SLIDING, FULL, SLIDING, FULL], "num_kv_shared_layers": 2}
_GEMMA4 = _SHARED_KV | {"global_head_dim": 32, "final_logit_softcapping": 5.0}
_ASSISTANT = {
    "backbone_hidden_size": 64,
    "num_centroids": 16,
    "centroid_intermediate_top_k": 4,
    "text_config": {
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "num_kv_shared_layers": LAYERS,
        "enable_moe_block": False,
        "use_double_wide_mlp": False,
    },
}
_SLIDING_ON = {"use_sliding_window": True}
_ALTERNATING = {"layer_types": [SLIDING, FULL] * 2}
_FIRST_DENSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
_NGRAMS = {"ple_layer_ids": [1], "make_ngram_vocab_size_divisible_by": 8}
_MUSICGEN = {
    "text_encoder": {"model_type": "t5", "d_model": 64, "d_ff": 96, "num_layers": 1, "vocab_size": 320},
    "audio_encoder": {"model_type": "encodec", "hidden_size": 16, "num_filters": 2, "codebook_size": 64},
    "decoder": {"num_codebooks": 1},
}

# A dictionary under the name of a sub-config holds that sub-config's exceptions.
EXCEPTIONS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "big_bird": {"attention_type": "original_full"},
    "blt": {
        "num_hidden_layers": 2,
        "encoder_config": {"hidden_size_global": 64, "num_hidden_layers": 1},
        "decoder_config": {"hidden_size_global": 64, "num_hidden_layers": 2},
    },
    "cohere2_moe": _FIRST_DENSE | {"num_shared_experts": 1, "prefix_dense_intermediate_size": 96},
    "cohere_compass_text": _ALTERNATING
    | {
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [3, 3, 2]},
            FULL: None,
        }
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 10000.0}},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "partial_rotary_factor": 0.25,
        "index_topk": 4,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1, "layer_types": [SLIDING, SLIDING, FULL, FULL]},
    "dots3_note": {"vision_config": {"mlp_layer_types": ["dense"], "per_layer_config": {}}},
    "dots3_note_text": {
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "swa_q_lora_rank": 48,
        "swa_kv_lora_rank": 40,
        "swa_head_dim": 32,
        "swa_qk_nope_head_dim": 24,
        "swa_v_head_dim": 12,
    },
    "ernie4_5_moe": {"moe_layer_end_index": LAYERS - 1},
    "falcon": {"num_kv_heads": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": _SHARED_KV | {"activation_sparsity_pattern": [0.8, 0.8, 0.0, 0.0]},
    "gemma4_assistant": _ASSISTANT,
    "gemma4_text": _GEMMA4 | {"enable_moe_block": True, "use_double_wide_mlp": True},
    "gemma4_unified_assistant": _ASSISTANT,
    "gemma4_unified_text": _GEMMA4,
    "glm_moe_dsa": {"indexer_types": ["full", "shared"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID,
    "hrm_text": {"num_hidden_layers": 2, "L_cycles": 2},
    "inkling2_loop_text": {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "num_hidden_layers": 6},
    "inkling_text": _FIRST_DENSE,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {
        "layer_types": [SLIDING, INDEXED, INDEXED, INDEXED],
        "index_pool_size": 16,
        "index_num_heads": 2,
        "index_num_local_tokens": 2,
        "index_num_sink_tokens": 2,
    },
    "laguna": _ALTERNATING | {"num_attention_heads_per_layer": [6, 4] * 2},
    "lfm2": {"full_attn_idxs": [1, 3], "block_multiple_of": 16},
    "lfm2_moe": {"layer_types": ["conv", FULL, "conv", FULL]},
    "longcat_flash": {"num_layers": 2, "zero_expert_num": 2, "head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mellum": _ALTERNATING,
    "minimax_m3_vl_text": _FIRST_DENSE | {"layer_types": [FULL, "minimax_m3_sparse"] * 2, "index_n_heads": 2},
    "mllama_text_model": {"cross_attention_layers": [2]},
    "modernbert-decoder": {"local_attention": 16},
    "musicgen": _MUSICGEN,
    "musicgen_melody": _MUSICGEN,
    "qwen2": _SLIDING_ON,
    "qwen2_moe": _SLIDING_ON,
    "qwen3": _SLIDING_ON,
    "qwen3_moe": _SLIDING_ON | {"mlp_only_layers": [0]},
    "qwen4_exp_text": _NGRAMS,
    "reformer": {"attn_layers": ["local"] * 2, "axial_pos_embds_dim": [16, 48], "axial_pos_shape": [16, 32]},
    "whisper": {"begin_suppress_tokens": None},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2, "num_hidden_layers": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {
        "layers_block_type": [LINEAR, "hybrid"] * 2,
        "use_shared_attention_adapter": True,
        "use_mem_rope": True,
        "num_key_value_heads": 4,
    },
    "zaya": {"num_experts_per_tok": 1},
}
