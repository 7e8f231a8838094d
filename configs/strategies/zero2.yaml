# Overlay: gradients and optimizer state sharded over the devices, by DeepSpeed.
trainer:
  strategy:
    class_path: lit_llm.ZeRO
    init_args:
      stage: 2
      offload_optimizer: false
      config: null  # or a DeepSpeed JSON file of your own
