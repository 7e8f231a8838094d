"""`lit-llm generate`."""

import argparse

from lit_llm import terminal
from lit_llm.errors import require


def generate(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("lit-llm generate", description="Answer a prompt with a trained model.")
    parser.add_argument("model", help="an exported model's folder, or a hub name")
    parser.add_argument("prompt")
    parser.add_argument("--system", help="a system message")
    parser.add_argument("--max_new_tokens", type=int, default=256, help="cut the answer there (default: 256)")
    parser.add_argument("--trust_remote_code", action="store_true", help="allow code that comes with the model")
    options = parser.parse_args(arguments)
    require(options.max_new_tokens > 0, "--max_new_tokens must be at least 1")

    import torch

    from lit_llm.cli.quiet import quiet_libraries
    from lit_llm.model.generation import answer
    from lit_llm.model.loading import Origin

    quiet_libraries()
    origin = Origin(options.model, trust_remote_code=options.trust_remote_code)
    tokenizer = origin.tokenizer
    if tokenizer.chat_template:
        turns = [("system", options.system), ("user", options.prompt)]
        messages = [{"role": role, "content": text} for role, text in turns if text is not None]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    else:
        require(options.system is None, f"{options.model} has no chat template, so it takes no system message")
        prompt = tokenizer(options.prompt)["input_ids"]
    require(prompt, "the prompt is empty")
    on_gpu = torch.cuda.is_available()
    model, _ = origin.load(torch.bfloat16 if on_gpu else torch.float32, seed=0)
    text, stopped = answer(model.to("cuda" if on_gpu else "cpu"), tokenizer, prompt, options.max_new_tokens)
    terminal.out.print(terminal.visible(text))
    if not stopped:
        terminal.note(f"The answer was cut at --max_new_tokens {options.max_new_tokens}")
