# Multi-turn DPO on video features, on top of the three stages of VTimeLLM and VidChain. Adjust the paths.
seed_everything: 42
model:
  class_path: DPOModule
  init_args:
    pretrained: lmsys/vicuna-7b-v1.5
    adapters: [checkpoints/stage2, checkpoints/stage3, checkpoints/stage4]  # merged, they are also the reference
    projector: {path: checkpoints/stage1/mm_projector.bin, trainable: false}
    tuning: {class_path: LoRA, init_args: {r: 8, alpha: 128}}
    loss: sigmoid
    beta: 0.5
    dpo_weight: 1.0
    sft_weight: 0.0
    optimizer: {name: adamw, lr: 1.0e-6, weight_decay: 0.0}
    schedule: {name: cosine, warmup_ratio: 0.1}
    gradient_checkpointing: true
    tf32: true
data:
  class_path: PreferenceData
  init_args:
    sources: [{path: data/mdpo-train.json}]  # add `min_score_gap: 10` to leave out close pairs
    features: data/clipvitl14.pth
    chat_template: vicuna_v1
    max_length: 2048
    global_batch_size: 8
trainer:
  strategy:
    class_path: lit_llm.ZeRO
    init_args: {stage: 2}
  precision: bf16-mixed
  max_steps: 100
  log_every_n_steps: 1
  default_root_dir: runs/mdpo-video-vicuna-7b
