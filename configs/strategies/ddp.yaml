# Overlay: the whole model on every device, with gradients reduced once a step.
trainer:
  strategy: {class_path: lit_llm.DDP}
