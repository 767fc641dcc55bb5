"""Our equivalents for the keys of axolotl, LLaMA-Factory, TRL and TrainingArguments.

Both the message for an unknown key and `init --from` read these tables. Names are separated by spaces.
"""

from enum import Enum
from fnmatch import fnmatchcase

SAME = {
    "model.name": "base_model model_name_or_path",
    "model.revision": "revision_of_model model_revision",
    "model.tokenizer": "tokenizer_config tokenizer_name_or_path",
    "model.router_loss": "moe_aux_loss_coef router_aux_loss_coef",
    "data.max_length": "sequence_len cutoff_len max_seq_length",
    "data.validation": "val_set_size val_size",
    "data.limit": "max_samples max_train_samples",
    "data.system": "default_system_message default_system",
    "data.template_variables": "chat_template_kwargs",
    "images.resolution": "image_size",
    "adapter.start_from": "lora_model_dir adapter_name_or_path",
    "adapter.rank": "lora_r lora_rank r",
    "adapter.alpha": "lora_alpha",
    "adapter.dropout": "lora_dropout",
    "adapter.lora_plus": "loraplus_lr_ratio",
    "adapter.targets": "lora_target_modules lora_target target_modules",
    "adapter.also_train": "lora_modules_to_save additional_target modules_to_save",
    "adapter.niter": "pissa_iter",
    "objective.beta": "rl_beta dpo_beta orpo_alpha pref_beta",
    "objective.gamma": "simpo_gamma",
    "objective.desirable_weight": "kto_desirable_weight kto_chosen_weight",
    "objective.undesirable_weight": "kto_undesirable_weight kto_rejected_weight",
    "objective.generations": "num_generations",
    "objective.max_new_tokens": "max_completion_length",
    "train.epochs": "num_epochs num_train_epochs",
    "train.steps": "max_steps",
    "train.learning_rate": "learning_rate lr",
    "train.schedule": "lr_scheduler lr_scheduler_type",
    "train.optimizer": "optimizer optim",
    "train.drop_last": "dataloader_drop_last",
    "train.checkpoint_every": "save_steps",
    "train.keep_checkpoints": "save_total_limit",
    "train.validate_every": "eval_steps",
    "train.keep_best": "load_best_model_at_end",
    "train.patience": "early_stopping_patience early_stopping_steps",
    "train.galore.rank": "galore_rank",
    "train.galore.update_gap": "galore_update_interval",
    "train.galore.scale": "galore_scale",
    "tracking.project": "wandb_project",
    "tracking.every": "logging_steps",
    "hub.repo": "hub_model_id",
    "hub.private": "hub_private_repo",
}
"""Our key, and other names for the same value."""

_EXPRESSED_DIFFERENTLY = {
    "`train.batch_size`, which is the whole step: the batch of a device times the accumulation steps "
    "times the devices": "gradient_accumulation_steps micro_batch_size per_device_train_batch_size "
    "global_batch_size train_batch_size",
    "`train.warmup`, in steps or as a share": "warmup_steps warmup_ratio",
    "`train.min_learning_rate`": "cosine_min_lr_ratio min_lr min_lr_rate",
    "`train.betas`": "adam_beta1 adam_beta2",
    "`train.precision`": "bf16 fp16 pure_bf16 bfloat16 float16 float32 torch_dtype",
    "`train.seed`": "data_seed",
    "`train.gradient_checkpointing`": "disable_gradient_checkpointing enable_activation_checkpointing "
    "activation_checkpointing",
    "`train.checkpoint_every`": "saves_per_epoch save_strategy save_epochs",
    "`train.validate_every`": "evals_per_epoch eval_strategy evaluation_strategy",
    "`train.optimizer: galore`": "use_galore",
    "`train.optimizer: muon`": "use_muon",
    "`train.processes` with `train.sharding: fsdp`": "deepspeed fsdp fsdp_config fsdp_version dist_config",
    "`train.processes`": "ray_num_workers dp_shard_size dp_replicate_size dp_size world_size",
    "`model.quantize: 4bit`": "load_in_4bit quantization_bit quant_config",
    "`model.quantize_experts`": "quantize_moe_experts",
    "`model.init: random`": "reinit_weights train_from_scratch",
    "`model.add_tokens`": "add_special_tokens additional_special_tokens",
    "`adapter`, which is `null` to train every weight": "finetuning_type use_peft peft_config",
    "`adapter.type`": "use_dora use_rslora peft_use_dora peft_use_rslora",
    "`adapter.init`": "init_lora_weights peft_init_lora_weights pissa_init loftq_config",
    "`adapter.targets`, which defaults to every linear layer": "lora_target_linear lora_target_parameters",
    "`objective.type`": "rl stage pref_loss loss_type dpo_loss_type",
    "`objective.rewards`": "reward_funcs",
    "`data.sources`": "dataset datasets dataset_name dataset_dir train_dataset pretraining_dataset",
    "`data.validation`": "test_datasets eval_dataset do_eval",
    "`data.template`": "chat_template chat_template_jinja chat_template_path custom_chat_template",
    "`data.template_variables`": "enable_thinking",
    "`data.train_on`": "train_on_inputs train_on_prompt mask_history roles_to_train assistant_only_loss "
    "completion_only_loss",
    "`data.overlong`": "excess_length_strategy truncation_mode",
    "`data.min_tokens`": "min_sample_len",
    "`data.deduplicate`": "dataset_exact_deduplication",
    "`data.attention`": "pretrain_multipack_attn",
    "`images.resolution`, which is the side of a square": "image_max_pixels max_pixels",
    "`images.train`": "freeze_vision_tower freeze_multi_modal_projector freeze_mm_modules",
    "a source's `weight`": "interleave_probs mix_strategy num_samples",
    "a source's `config`": "subset dataset_config",
    "a source's `path`": "data_files file_name",
    "a source's `dataset`": "hf_hub_url",
    "a source's `columns`": "field field_messages field_chosen field_rejected field_tools field_instruction "
    "field_input field_output field_system text_column dataset_text_field",
    "`tracking.trackers`": "report_to use_wandb use_tensorboard",
    "`hub.repo`": "push_to_hub",
}
_IN_A_SOURCE = {"name": "`config`", "type": "`columns`, which the usual shapes of row do not need"}


class Support(Enum):
    CANNOT = "Cannot be done here"
    NO_EQUIVALENT = "No equivalent"
    NOT_NEEDED = "Not needed here"


_REASONS = {
    Support.CANNOT: {
        "video and audio are not trained on": "videos audios",
        "reward models and classifiers are not trained": "reward_model process_reward_model num_labels",
        "there is no such loss": "use_eaft use_eaft_loss use_dft_loss use_asft_loss diffusion kd_trainer",
        "either an adapter or every weight is trained, not chosen layers": "unfrozen_parameters "
        "lisa_n_layers use_llama_pro peft_layers_to_transform",
        "adapters are not merged and restarted during a run": "relora relora_steps",
        "the architecture is not changed": "mixture_of_depths peft_layer_replication",
        "there is no quantization-aware training": "qat use_onebitllms llmcompressor",
        "the base must have plain weights, which `model.quantize` can round": "gptq",
        "the reference is always the starting model": "ref_model ref_model_adapters",
        "there is one training loop": "trainer_cls",
    },
    Support.NO_EQUIVALENT: {
        "a step here counts rows, not packed sequences, and rows are never padded; for as many tokens in a "
        "step, multiply `train.batch_size` by the rows that fit in `data.max_length`": "sample_packing "
        "packing neat_packing use_packed_sequences",
        "frozen weights are not held in 8 bits; `model.quantize: 4bit` saves more memory": "load_in_8bit fp8",
        "4-bit weights are always NF4": "bnb_config_kwargs bnb_4bit_* double_quantization quantization_* "
        "model_quantization_config*",
        "AdamW is used, so the learning rate may need to change": "use_apollo use_badam "
        "use_adam_mini optim_config",
        "the optimizer has no such setting": "adam_eps* adam_beta3 optim_* galore_* apollo_* badam_* dion_* "
        "qgalore_*",
        "only an adapter's B can have a rate of its own": "loraplus_lr_embedding embedding_lr* lr_groups",
        "all layers have one rank and alpha": "lora_rank_pattern lora_alpha_pattern rank_pattern",
        "the schedule has no such setting": "lr_scheduler_* lr_quadratic_warmup lr_div_factor eta_min "
        "cosine_constant_lr_ratio jagged_*",
        "the loss has no such term": "*label_smoothing* pref_ftx pref_bco_weight rpo_alpha cpo_alpha "
        "ld_alpha dpo_use_weighting dpo_norm_loss dpo_loss_weights",
        "no noise is added to embeddings": "neftune_noise_alpha noisy_embedding_alpha",
        "rows are always drawn in a shuffled order": "group_by_length curriculum_sampling disable_shuffling "
        "train_sampling_strategy length_column_name",
        "only `data.max_length` limits a row": "max_prompt_len* eval_sequence_len",
        "the tokenizer's own special tokens are kept": "bos_token eos_token unk_token added_tokens_overrides "
        "new_special_tokens_config",
        "a pretrained model's config is kept": "model_config overrides_of_model_* rope_scaling shift_attn "
        "base_model_config resize_token_embeddings_to_32x",
        "a model is not split by tensor, sequence, expert or stage": "*_parallel_size *_parallel_degree "
        "sequence_parallel expert_parallel_* cp_size cp_mode parallelism_config",
        "nothing is moved to the CPU to save memory": "*_offloading use_kt kt_*",
        "the best weights are those with the lowest validation loss": "metric_for_best_model "
        "greater_is_better",
        "scores other than the loss go under `evaluation`": "do_causal_lm_eval eval_causal_lm_metrics "
        "do_bench_eval compute_accuracy predict_with_generate do_predict generate_samples",
        "only wandb and tensorboard are reported to": "*mlflow* *comet* *swanlab* *trackio* *otel_*",
        "a run stops only for a loss that is not finite": "loss_watchdog_*",
        "it belongs to a method that is not here": "eaft_* asft_* ebft relora_* lisa_* oft_* ppo_* kd_* "
        "freeze_trainable_* freeze_extra_modules center_rewards_coefficient trl *vllm*",
    },
    Support.NOT_NEEDED: {
        "secrets stay out of recipes; log in with the service's own command": "token hf_token *hub_token "
        "*auth_token *api_key *secret* *password* *webhook*",
        "results go to the store, and are linked under `outputs/`": "output_dir overwrite_output_dir "
        "save_* logging_dir export_* merge_lora pissa_convert hub_*",
        "a stopped run carries on by itself": "*resume_from_checkpoint* ignore_data_skip "
        "restore_callback_states_from_checkpoint enable_jit_checkpoint",
        "data is tokenized once, kept, and read from disk": "dataset_* *_prepare_dataset tokenized_path "
        "overwrite_cache cache_dir preprocessing_* dataloader_* streaming* *buffer_size batching_workers "
        "remove_unused_columns label_names push_dataset_to_hub shuffle_*",
        "rows are never padded": "pad_* padding_free sample_packing_* eval_*packing batch_flattening "
        "packing_strategy batching_strategy ignore_pad_token_for_loss max_packed_sequence_len",
        "the passes of a step are sized by `train.micro_batch_tokens`": "*eval_batch_size "
        "auto_find_batch_size eval_accumulation_steps average_tokens_across_devices",
        "kernels and number formats are chosen for the machine": "*attn* *_attention flash_* *liger* "
        "*_kernel *kernels kernel_config *cross_entropy* torch_compile* tf32 tiled_mlp* use_unsloth* "
        "experts_implementation use_s*moe *_fusion llama4_linearized_experts *_full_eval "
        "fp8_* upcast_* use_cache torch_empty_cache_* "
        "*_checkpointing_kwargs use_reentrant_gc",
        "the classes come from the model's own files": "model_type tokenizer_type tokenizer_use_* "
        "tokenizer_legacy use_fast_tokenizer cls_model_config is_*_derived_model lora_fan_in_fan_out "
        "resize_vocab task_type processor_type",
        "the token that ends a reply is found from the chat template": "eot_tokens",
        "processes and devices are set up from `train.processes`": "ddp* device device_map local_rank "
        "use_cpu use_ray ray_* accelerator_config low_cpu_mem_usage experimental_skip_move_to_device "
        "init_config fsdp_* gpu_memory_limit max_memory",
        "the model's own processor resizes images": "image_*",
        "an image's name starts at the folder of its row's file": "media_dir",
        "no video or audio is read": "video_* audio_*",
        "wandb takes it from its own environment variables": "wandb_* run_name",
        "progress and losses are always shown": "plot_loss logging_* log_* disable_tqdm debug include_* "
        "skip_memory_metrics",
        "the start and the end of a run are always validated": "eval_* batch_eval_metrics "
        "prediction_loss_only",
        "the reference's scores are always computed ahead": "precompute_ref_*",
        "a recipe always trains, repeatably, and refuses unknown keys": "do_train full_determinism strict",
        "it is for chatting, which is `lm-assets chat`": "infer_* sample_backend gradio_*",
    },
}
"""Patterns of keys that have no counterpart. The first match wins."""


def equivalent(key: str, in_source: bool = False) -> str | None:
    """Names our equivalent of a peer's key, in words for a message."""
    if in_source and key in _IN_A_SOURCE:
        return _IN_A_SOURCE[key]
    known = {f"`{ours}`": names for ours, names in SAME.items()} | _EXPRESSED_DIFFERENTLY
    return next((ours for ours, names in known.items() if key in names.split()), None)


def without_equivalent(key: str) -> tuple[Support, str] | None:
    for support, reasons in _REASONS.items():
        for reason, patterns in reasons.items():
            if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
                return support, reason
    return None
