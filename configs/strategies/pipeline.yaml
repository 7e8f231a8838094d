# Overlay: the layers in two stages, on a 1F1B schedule.
trainer:
  devices: 2  # with a multiple of that, the rest is data parallel
  strategy:
    class_path: lit_llm.ModelParallel
    init_args: {pipeline: 2}
