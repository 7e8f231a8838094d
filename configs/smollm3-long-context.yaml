# Overlay for smollm3-h100: sequences of up to 131,072 tokens, each split over eight H100s.
model:
  init_args:
    config_overrides:
      max_position_embeddings: 131072
      rope_parameters: {rope_type: yarn, factor: 2.0, original_max_position_embeddings: 65536}
data:
  init_args:
    max_length: 131072
trainer:
  devices: 8
  strategy:
    class_path: lit_llm.ModelParallel
    init_args: {context: 8}
  default_root_dir: runs/smollm3-long-context
