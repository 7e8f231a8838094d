# Teach SmolLM2-135M-Instruct to route support tickets. The tickets and their labels are model-written.
model:
  class_path: SFTModule
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    tuning: {class_path: LoRA, init_args: {r: 8, alpha: 16}}
    optimizer: {lr: 1.0e-3}
data:
  class_path: SFTData
  init_args:
    sources:
      path: examples/tickets.csv
      columns: {prompt: "{Subject}: {Message}", completion: Team}
      include_if: Checked
    system_prompt: "Route the ticket to one team: account, billing, shipping or technical."
    holdout: 0.2
    holdout_by: hash
    global_batch_size: 8
validation: {metrics: [exact_match], max_new_tokens: 8, at_start: true}
export: {checkpoint: best}
trainer:
  max_epochs: 3
  default_root_dir: runs/tickets
