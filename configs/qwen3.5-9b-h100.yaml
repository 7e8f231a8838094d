# LoRA on the text model of Qwen3.5-9B, on one H100.
# Install the `fla` extra for its gated delta nets. The vision tower stays on the CPU, and is in the export.
seed_everything: 42
model:
  class_path: SFTModule
  init_args:
    pretrained: Qwen/Qwen3.5-9B
    tuning: {class_path: LoRA, init_args: {r: 16, alpha: 32}}
    optimizer: {name: adamw, lr: 1.0e-4}
    schedule: {name: cosine, warmup_ratio: 0.03}
    gradient_checkpointing: true
data:
  class_path: SFTData
  init_args:
    sources: trl-lib/Capybara  # or a file of your own
    holdout: 0.01
    max_length: 4096
    global_batch_size: 32
validation: {every_n_steps: 100}
checkpoint: {every_n_steps: 100, keep: 2}
export: {dtype: bfloat16}
trainer:
  devices: 1
  precision: bf16-mixed
  max_epochs: 1
  default_root_dir: runs/qwen3.5-9b-h100
