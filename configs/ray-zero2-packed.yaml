# Two packed steps on all weights, under DeepSpeed's ZeRO-2 on two Ray workers.
seed_everything: 42
model:
  class_path: SFTModule
  init_args:
    pretrained: HuggingFaceTB/SmolLM2-135M
    special_tokens: {pad_token: <|endoftext|>}
    optimizer: {name: adamw, lr: 1.0e-5}
    schedule: {name: cosine}
data:
  class_path: SFTData
  init_args:
    sources: tatsu-lab/alpaca
    holdout: 0.01
    max_length: 1024
    global_batch_tokens: 2048  # 4096 with accumulate_grad_batches: 2
    micro_batch_tokens: 1024
ray: {num_workers: 2}
trainer:
  strategy:
    class_path: lit_llm.ZeRO
    init_args: {config: configs/deepspeed/zero2.json}  # found in the installed package too
  accumulate_grad_batches: 1
  max_steps: 2
  default_root_dir: runs/ray-zero2-packed
