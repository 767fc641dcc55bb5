"""Shrinks any architecture's default config, and keeps one layer of each kind that it has."""

import re
from dataclasses import fields

from transformers import CONFIG_MAPPING

LAYERS = 4
_SIZES = {
    r"(hidden_size|d_model|n_embd|emb_dim|embedding_(size|dim)|word_embed_proj_dim|lru_width)": 32,
    r"(hidden_size_global|adapter_(in_dim|out_dim|input_size))": 32,
    r"(out_hidden_size|vision_output_dim|projector_(in|out)put_dim|(in|out)put_embedding_size)": 32,
    r"(.*intermediate_size.*|.*ffn_(dim|hidden_size)|d_inner|dff|dim_ff|mlp_dim|feed_forward_size)": 48,
    r"(num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers|num_(de|en)coder_layers)": LAYERS,
    r"(depth|num_blocks)": 1,
    r"((swa_)?num_attention_heads|n_heads?|(num|attention)_heads|.*coder_attention_heads)": 4,
    r"((swa_)?num_key_value_heads|num_kv_heads|num_query_groups|linear_num_(key_)?heads)": 2,
    r"(linear_num_value_heads|index(er)?_n(um)?_heads)": 4,
    r"((swa_|global_|v_|qk_nope_|qk_rope_|linear_.*|index_|indexer_)?head_dim|d_head|kv_channels)": 8,
    r"(rotary_dim|dim_head|query_pre_attn_scalar|hidden_size_per_layer_input|laurel_rank)": 8,
    r"(.*_lora_rank|.*lowrank|.*state_size|mamba_d_state|.*chunk_size|router_hidden_size)": 16,
    r"(mamba_(n|num)_heads|mamba_(d_head|head_dim)|mamba_dt_rank|time_step_rank)": 8,
    r"(num_local_experts|num_experts|n_routed_experts|moe_num_experts|zero_expert_num)": 4,
    r"(num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts)": 2,
    r"(n_groups?|topk_group|mamba_n_groups|num_expert_group|first_k_dense_replace|num_dense_layers)": 1,
    r"(sliding_window(_size)?|attention_window_size|window_size)": 6,
    r"(max_position_embeddings|n_positions|max_seq_len|attention_chunk_size|max_target_positions)": 256,
    r"(.*dropout.*|.*pdrop|.*layerdrop|.*jitter_noise)": 0.0,
    r"(initializer_range|init_std)": 0.1,
}
_LATENT = {"num_key_value_heads": 4}
_SHARING = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SHORT_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_THREE_AXES = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}
_INDEXED = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 8,
    "indexer_budget": 16,
    "indexer_compress_ratio": 2,
}
_SHARED_BLOCK = {"layers_block_type": ["mamba", "hybrid"] * 2, "num_hidden_layers": LAYERS}
_OWN = {
    "bamba": {"attn_layer_indices": [1, 3], "mamba_d_head": 8},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}},
    "dory": {
        "num_hidden_layers": 4,
        "n_input_layers": 1,
        "n_output_layers": 1,
        "n_recurrent_layers": 2,
        "layer_types": None,
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 16, "per_layer_config": {}},
    "emu3": {"vocabulary_map": {}},
    "emu3_vqgan": {
        "base_channels": 32,
        "codebook_size": 16,
        "channel_multiplier": [1, 1],
        "num_res_blocks": 1,
    },
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": _SHARING
    | {"intermediate_size": 48, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma3n_vision": {"architecture": "test_resnet"},
    "gemma4": {
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "position_embedding_size": 8,
        }
    },
    "gemma4_text": _SHARING,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": dict.fromkeys(("layer_types", "index_layers", "kv_source_layers", "mlp_only_layers"))
    | {"head_dim": 16, "index_num_heads": 1},
    "lfm2": _SHORT_CONVOLUTIONS,
    "lfm2_moe": _SHORT_CONVOLUTIONS,
    "mamba2": {"num_heads": 8},
    "mpt": {"attn_config": {}},
    **dict.fromkeys(("qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"), _THREE_AXES),
    "qwen4_exp_text": _INDEXED,
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2, "num_blocks": LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zamba": _SHARED_BLOCK,
    "zamba2": _SHARED_BLOCK,
    "zaya": {"num_experts_per_tok": 1},
}
# Some defaults leave these unset, though the model needs them.
_REQUIRED = ("head_dim", "num_experts_per_tok", "n_routed_experts", "num_key_value_heads")


def tiny_settings(config_class, vocabulary):
    """What to pass to the class, for it and for each config inside it."""
    default = config_class()
    values, own = default.to_dict(), {entry.name for entry in fields(config_class)}
    values = {
        key: getattr(default, key) for key in own - values.keys() if key in default.attribute_map
    } | values
    settings = {}
    for key in own & values.keys():
        if key in config_class.sub_configs and (part := getattr(default, key)) is not None:
            settings[key] = tiny_settings(type(part), vocabulary)
            settings[key] |= {"model_type": part.model_type} if part.model_type else {}
        elif type(values[key]) in (int, float) or (key in _REQUIRED and values[key] is None):
            settings.update((key, size) for pattern, size in _SIZES.items() if re.fullmatch(pattern, key))
    settings |= _per_layer(default, {key: values[key] for key in own & values.keys()})
    settings |= {
        key: vocabulary
        for key in ("vocab_size", "unpadded_vocab_size", "vocab_size_per_layer_input")
        if key in own
    }
    ids = {"bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 1, "decoder_start_token_id": 1}
    settings |= {key: index for key, index in ids.items() if values.get(key) is not None}
    settings |= {"is_decoder": True} if "is_decoder" in own else {}
    settings |= _LATENT if "kv_lora_rank" in own and "num_key_value_heads" in own else {}
    return settings | _OWN.get(config_class.model_type, {})


def tiny_config(kind, vocabulary, **overrides):
    return CONFIG_MAPPING[kind](**tiny_settings(CONFIG_MAPPING[kind], vocabulary) | overrides)


def _per_layer(default, values):
    count = getattr(default, "num_hidden_layers", None)
    lists = {key: own for key, own in values.items() if isinstance(own, list) and len(own) == count}
    if not lists or count <= LAYERS:
        return lists if count == LAYERS else {}
    kinds = [str(row) for row in zip(*lists.values(), strict=True)]
    firsts = sorted({kinds.index(kind) for kind in kinds})
    kept = sorted([*dict.fromkeys([*firsts, *range(count)])][:LAYERS])
    return {key: [own[index] for index in kept] for key, own in lists.items()}
