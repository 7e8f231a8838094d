# KTO: learn from a shipped sample of single answers that are labelled good or bad, on any laptop.
seed_everything: 42
model:
  class_path: KTOModule
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    # adapters: [runs/quickstart/adapter]  # to continue from the SFT quickstart
    beta: 0.1
    desirable_weight: 1.0  # raise the weight of the label that has fewer rows
    undesirable_weight: 1.0
    tuning: {class_path: LoRA, init_args: {r: 8, alpha: 16}}
    optimizer: {name: adamw, lr: 5.0e-4}
    schedule: {name: cosine, warmup_steps: 1}
data:
  class_path: FeedbackData
  init_args:
    sources: sample:feedback  # put your own file here: SFT's columns, and a label
    holdout: 16
    global_batch_size: 8
validation: {every_n_steps: 3, at_start: true}
trainer:
  max_epochs: 1
  default_root_dir: runs/quickstart-kto
