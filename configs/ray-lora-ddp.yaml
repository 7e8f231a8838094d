# Two steps of LoRA with 8-bit AdamW, under DDP on two Ray workers.
seed_everything: 42
model:
  class_path: SFTModule
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M
    special_tokens: {pad_token: <|endoftext|>}
    tuning: {class_path: LoRA, init_args: {r: 8, alpha: 16, dropout: 0.05}}
    optimizer: {name: adamw_8bit, lr: 1.0e-5}
    schedule: {name: cosine}
data:
  class_path: SFTData
  init_args:
    sources: tatsu-lab/alpaca
    holdout: 0.05
    max_length: 1024
    global_batch_size: 16
ray: {num_workers: 2}
trainer:
  strategy: {class_path: lit_llm.DDP}
  max_steps: 2
  default_root_dir: runs/ray-lora-ddp
