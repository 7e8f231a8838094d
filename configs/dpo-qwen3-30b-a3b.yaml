# DPO on all of Qwen3-30B-A3B, over two nodes of eight H100s.
# transformers stacks the experts as it loads them, so each node needs about 60 GB of disk in LIT_LLM_CACHE at the start.
seed_everything: 42
model:
  class_path: DPOModule
  init_args:
    pretrained: Qwen/Qwen3-30B-A3B
    beta: 0.1
    loss: sigmoid
    router_aux_loss: 0.001
    optimizer: {name: adamw, lr: 5.0e-8}
    gradient_checkpointing: true
data:
  class_path: PreferenceData
  init_args:
    sources: Intel/orca_dpo_pairs  # system, question, chosen, rejected
    holdout: 0.01
    test_holdout: 0.01
    max_length: 4096
    global_batch_size: 64
    micro_batch_tokens: 2048  # several micro-batches for each stage of the pipeline
    shuffle: true
validation: {every_n_steps: 50}
checkpoint: {every_n_steps: 50, keep: 2}
export: {dtype: bfloat16}
# tracking: {wandb: true, swanlab: true}
# profile: {steps: [5], ranks: [0, 8]}
trainer:
  num_nodes: 2
  devices: 8
  precision: bf16-mixed
  deterministic: false
  strategy:
    class_path: lit_llm.ModelParallel
    init_args: {tensor: 2, pipeline: 8, expert: 1, context: 1}
  default_root_dir: runs/dpo-qwen3-30b-a3b
