# Train all of Pythia-12B on one 80 GB GPU, 1.2B weights at a time. Give it --data.sources.
seed_everything: 42
model:
  class_path: RotationModule
  init_args:
    pretrained: EleutherAI/pythia-12b
    tuning:
      class_path: Rotation
      init_args: {max_active_params: 1.2B, every_n_steps: 50, churn: 1.0, quantize_inactive: true}
    optimizer: {name: adamw, lr: 2.0e-4, eps: 1.0e-7, weight_decay: 0.0}  # adamw_8bit saves 6 bytes per active weight
    schedule: {name: constant}
    gradient_checkpointing: true
data:
  class_path: SFTData
  init_args:
    holdout: 512
    max_source_length: 512
    max_target_length: 256
    global_batch_size: 16
validation:
  every_n_steps: 250
  prompts: ["What keeps the Moon in its orbit?"]
checkpoint: {every_n_steps: 250, keep: 40}  # each takes about 57 GB
trainer:
  max_epochs: 3
  gradient_clip_val: 0.3
  log_every_n_steps: 10
  default_root_dir: runs/rotation-pythia-12b
