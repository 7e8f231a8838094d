# Overlay: weights, gradients and optimizer state sharded over the devices, by FSDP2.
trainer:
  strategy:
    class_path: lit_llm.FSDP
    init_args:
      shard_size: null  # 8 shards within each node of eight, and replicates across nodes
      cpu_offload: false
