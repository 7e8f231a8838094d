# ORPO: learn the chosen answers of a shipped sample of pairs and the preference at once, with no reference.
seed_everything: 42
model:
  class_path: DPOModule
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    loss: orpo
    beta: 0.1  # the weight of the odds ratio, beside the cross-entropy
    tuning: {class_path: LoRA, init_args: {r: 8, alpha: 16}}
    optimizer: {name: adamw, lr: 5.0e-4}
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
  default_root_dir: runs/quickstart-orpo
