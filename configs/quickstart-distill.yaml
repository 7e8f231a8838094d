# Teach SmolLM2-135M-Instruct to predict as SmolLM2-360M-Instruct does, on a shipped sample, on any laptop.
seed_everything: 42
model:
  class_path: DistillModule
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    teacher: HuggingFaceTB/SmolLM2-360M-Instruct  # or the model/ folder of an earlier run
    # teacher_quantize: int4  # for a teacher that does not fit otherwise
    divergence: forward
    sft_weight: 0.0  # raise it to learn the rows' own answers too
    tuning: {class_path: LoRA, init_args: {r: 8, alpha: 16}}
    optimizer: {name: adamw, lr: 1.0e-3}
    schedule: {name: cosine, warmup_steps: 2}
data:
  class_path: SFTData
  init_args:
    sources: sample:chats  # put your own file here
    holdout: 16
    global_batch_size: 8
validation: {every_n_steps: 5, at_start: true}
trainer:
  max_epochs: 1
  default_root_dir: runs/quickstart-distill
