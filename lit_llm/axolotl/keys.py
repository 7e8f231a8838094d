"""The keys that have no setting here: those that are not needed, and those of features that are missing."""

from difflib import get_close_matches
from fnmatch import fnmatchcase

from lit_llm.axolotl.conversion import Section

# Each reason or feature, with its keys. A key may be a pattern.
KeyTable = dict[str, str]

OFF = "empty, or switched off"
NO_EFFECT = "without effect beside the other keys"
KERNELS = "lit-llm picks its own kernels"
MEMORY = "memory only; `lit-llm check` says whether the run fits"
DEVICES = "lit-llm places, shards and gathers the model itself"
WATCHING = "logging or watching only"
ONLINE_RL = "online reinforcement learning, such as GRPO"
REWARD_MODELS = "reward models and classifiers"

NOT_NEEDED: KeyTable = {
    KERNELS: """
        attn_implementation *_attention flash_attn_* flash_optimum flex_attn_* sdpa_varlen gemma4_hybrid_attn_impl
        *_kernel *_kernels liger_* cut_cross_entropy chunked_cross_entropy* experts_implementation expert_backend
        use_scattermoe use_sonicmoe moe_* dsv4_* llama4_linearized_experts torch_compile* deepcompile unsloth_*
        resize_token_embeddings_to_32x ring_attn_func heads_k_stride dpo_use_logits_to_keep
    """,
    "batches never have padding": """
        sample_packing_* eval_sample_packing pad_to_* batch_flattening multipack_real_batches group_by_length
        dpo_padding_free max_packed_sequence_len pretrain_multipack_* streaming_multipack_buffer_size
    """,
    MEMORY: """
        eval_batch_size auto_find_batch_size gradient_checkpointing_kwargs selective_checkpointing *_offloading
        tiled_mlp* ple_cpu_offload low_cpu_mem_usage max_memory gpu_memory_limit gc_steps gc_collect_steps lora_on_cpu
        torch_empty_cache_steps embeddings_skip_upcast quantize_moe_experts nonexpert_quantization gemma4_*_nonexpert
        qlora_sharded_model_loading precompute_ref_log_probs peft_autocast_adapter_dtype fp32_norm*
    """,
    DEVICES: """
        device device_map world_size local_rank ddp ddp_* fsdp_* accelerator_config experimental_skip_move_to_device
        expert_parallel_* ray_* resources_per_worker torchdistx_path
    """,
    "rows are tokenised once into lit-llm's cache, and shuffled in each epoch": """
        dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory skip_prepare_dataset streaming
        num_dataset_shards_to_save push_dataset_to_hub remove_unused_columns dataloader_* shuffle_* is_preprocess
        preprocess_iterable total_num_tokens total_supervised_tokens
    """,
    "found from the model, its tokenizer and its template": """
        tokenizer_type tokenizer_use_fast tokenizer_legacy cls_model_config is_*_derived_model lora_fan_in_fan_out
        eot_tokens base_model_ignore_patterns mean_resizing_embeddings hf_use_auth_token
    """,
    "a run always saves checkpoints that can resume, and a merged model in safetensors": """
        save_strategy save_first_step save_only_model save_safetensors dynamic_checkpoint merge_lora merge_method
        tokenizer_save_jinja_files hub_strategy hub_revision
    """,
    WATCHING: """
        use_tensorboard wandb_* *mlflow* use_comet comet_* swanlab_* trackio_* *otel_metrics* gradio_* profiler_*
        loss_watchdog_* include_tkps include_tokens_per_second debug eval_table_size eval_max_new_tokens
        eval_causal_lm_metrics do_causal_lm_eval do_bench_eval bench_* lm_eval_* generate_samples generation_*
        num_generation_samples dpo_generate_during_eval eval_strategy evaluation_strategy eval_sequence_len
    """,
    "Axolotl does not train by them either": "strict axolotl_config_path adam_eps eta_min torch_dtype test_value",
}

MISSING: KeyTable = {
    ONLINE_RL: "trl vllm ebft nemo_gym_*",
    REWARD_MODELS: "reward_model process_reward_model num_labels center_rewards_coefficient",
    "weighted or length-normalised DPO": "dpo_use_weighting dpo_norm_loss",
    "diffusion training": "diffusion diffusion_*",
    "losses that weigh tokens, such as EAFT and DFT": "use_eaft eaft_* liger_use_token_scaling",
    "training on images, audio or video": "processor_* image_* freeze_mm_modules role_boundaries",
    "quantisation-aware training": "qat quantization use_onebitllms nvfp4_merge_aware*",
    "FP8 training; remove these keys to train in bf16": "fp8 fp8_*",
    "GPTQ and other quantised formats; name a bf16 copy as base_model": """
        gptq gptq_* model_quantization_config*
    """,
    "sparse fine-tuning": "llmcompressor",
    "freezing weights by name; a Tuning of your own can, as docs/extending.md shows": """
        unfrozen_parameters spectrum_*
    """,
    "LISA; model.tuning: Rotation is its nearest relative": "lisa_*",
    "ReLoRA and restarts of the schedule": "relora relora_* jagged_restart_*",
    "LoftQ, MoRA and replicated layers": "peft mora peft_layer_replication",
    "resuming another trainer's checkpoint": "resume_from_checkpoint",
    "several learning rates, as in LoRA+": "loraplus_* embedding_lr* lr_groups",
    "further shapes of the schedule": "lr_quadratic_warmup cosine_constant_lr_ratio lr_scheduler_kwargs lr_div_factor",
    "the settings of other optimizers": """
        optim_args optim_target_modules adam_beta3 adam_epsilon2 dion_* qgalore_* grokfast_*
    """,
    "NEFTune": "neftune_noise_alpha noisy_embedding_alpha",
    "other attention, such as PoSE and scaled softmax": "use_pose pose_* scaling_softmax* s2_attention dense_mixer",
    "renaming, repairing or removing tokens": "added_tokens_overrides fix_untrained_tokens shrink_embeddings",
    "arguments for the model's constructor": "model_kwargs overrides_of_model_kwargs",
    "streamed pre-training; put the text, or a slice of it, under `datasets` with type: completion": """
        pretraining_dataset pretraining_sample_concatenation
    """,
    "removing duplicate rows": "dataset_exact_deduplication",
    "a least length of rows, or a limit on the prompt alone": "min_sample_len max_prompt_len",
    "shards of a data set; a source's `sample` or a slice in its `split` takes a part": """
        dataset_shard_* shards shards_idx
    """,
    "another trainer": "trainer_cls hatchery",
}


def settle_the_rest(section: Section, not_needed: KeyTable, missing: KeyTable) -> None:
    """Deals with the keys that no translation took. An unknown key may matter, so it is refused."""
    for key, value in section.unsettled().items():
        feature = _entry_for(key, missing)
        reason = _entry_for(key, not_needed)
        if value is None or (not value and (feature or not reason)):
            section.skip(OFF, key)
        elif feature:
            section.refuse(feature, key)
        elif reason:
            section.skip(reason, key)
        else:
            names = [*section.asked, *" ".join([*not_needed.values(), *missing.values()]).split()]
            close = get_close_matches(key, [name for name in names if "*" not in name], n=1, cutoff=0.8)
            advice = f"did you mean {close[0]}?" if close else "remove it if it does not change what is learned"
            section.refuse(f"an unknown key; {advice}", key)


def _entry_for(key: str, table: KeyTable) -> str | None:
    for entry, patterns in table.items():
        if any(fnmatchcase(key, pattern) for pattern in patterns.split()):
            return entry
    return None
