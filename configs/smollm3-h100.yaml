# Fine-tune all of SmolLM3-3B on French chats, on one H100.
seed_everything: 42
model:
  class_path: SFTModule
  init_args:
    pretrained: HuggingFaceTB/SmolLM3-3B
    optimizer: {name: adamw, lr: 8.0e-6, betas: [0.9, 0.95], eps: 1.0e-8, weight_decay: 0.01}
    schedule: {name: cosine, warmup_steps: 50, min_lr: 2.0e-6}
    gradient_checkpointing: true
data:
  class_path: SFTData
  init_args:
    sources:
      - path: legmlai/openhermes-fr  # or a folder with train, validation and test files, and then no holdouts
        split: train
        columns: {prompt: prompt, completion: accepted_completion}
        # exclude_if: bad_entry
        sample: 80000
        seed: 42
    holdout: 0.01
    test_holdout: 0.01
    chat_template_kwargs: {enable_thinking: false}
    max_length: 8192
    global_batch_size: 64
    loader: {workers: 4, prefetch: 2}  # in pinned memory on a GPU
validation: {every_n_steps: 50}
checkpoint: {every_n_steps: 200, keep: 2}
export:
  checkpoint: best
  # hub_repo: owner/name  # uploads it, privately; `lit-llm export --quantize int8` or int4 makes smaller copies
tracking: {trackio: true, project: smollm3, artifacts: true}
trainer:
  devices: 1
  precision: bf16-mixed
  max_epochs: 1
  gradient_clip_val: 1.0
  log_every_n_steps: 5
  default_root_dir: runs/smollm3-h100
