# QLoRA on Llama 3.3 70B, with its 4-bit layers sharded by FSDP over two GPUs.
# It writes the adapter alone: a merged model takes 141 GB in bf16, and several times that on disk while it is made.
seed_everything: 42
model:
  class_path: SFTModule
  init_args:
    pretrained: meta-llama/Llama-3.3-70B-Instruct  # or a bitsandbytes 4-bit copy
    tuning: {class_path: LoRA, init_args: {r: 16, alpha: 32, quantize: int4}}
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
checkpoint: {every_n_steps: 50, keep: 2}
export: {model: false}
trainer:
  devices: 2
  strategy: fsdp
  precision: bf16-mixed
  max_epochs: 1
  default_root_dir: runs/qlora-llama-70b
