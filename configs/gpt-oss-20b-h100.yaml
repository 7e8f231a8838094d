# LoRA on the attention and the experts of gpt-oss-20b, on one H100.
# Its MXFP4 weights are dequantised, to 42 GB in bf16. The export is merged in fp32, which takes 84 GB of CPU memory.
seed_everything: 42
model:
  class_path: SFTModule
  init_args:
    pretrained: openai/gpt-oss-20b
    tuning: {class_path: LoRA, init_args: {r: 8, alpha: 16}}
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
  default_root_dir: runs/gpt-oss-20b-h100
