# Overlay: weights, gradients and optimizer state sharded over the devices, by DeepSpeed.
trainer:
  strategy:
    class_path: lit_llm.ZeRO
    init_args:
      stage: 3
      offload_optimizer: false
      offload_parameters: false
      config: null  # or a DeepSpeed JSON file of your own
