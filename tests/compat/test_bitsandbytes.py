import inspect
import logging

import bitsandbytes

from lit_llm.compat.bitsandbytes import silence_int8_cast_warning


def test_the_int8_layers_logger_drops_the_cast_warning_and_keeps_others(caplog):
    module = inspect.getmodule(bitsandbytes.matmul)
    assert "inputs will be cast" in inspect.getsource(module)

    silence_int8_cast_warning()
    with caplog.at_level(logging.WARNING, module.logger.name):
        module.logger.warning("MatMul8bitLt: inputs will be cast from %s to float16", "float32")
        module.logger.warning("another warning")

    assert caplog.messages == ["another warning"]
