# Teach SmolLM2-135M-Instruct a preference from a shipped sample of pairs, on any laptop.
seed_everything: 42
model:
  class_path: DPOModule
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    # adapters: [runs/quickstart/adapter]  # to continue from the SFT quickstart
    beta: 0.1
    tuning: {class_path: LoRA, init_args: {r: 8, alpha: 16}}
    optimizer: {name: adamw, lr: 2.0e-4}
    schedule: {name: cosine, warmup_steps: 1}
data:
  class_path: PreferenceData
  init_args:
    sources: sample:pairs  # put your own file here
    holdout: 16
    global_batch_size: 8
validation: {every_n_steps: 3, at_start: true}
trainer:
  max_epochs: 1
  default_root_dir: runs/quickstart-dpo
