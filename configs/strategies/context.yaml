# Overlay: each micro-batch's tokens divided over two devices.
trainer:
  devices: 2  # with a multiple of that, the rest is data parallel
  strategy:
    class_path: lit_llm.ModelParallel
    init_args: {context: 2}
