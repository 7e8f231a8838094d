"""`lit-llm export`."""

import argparse
from pathlib import Path

from lit_llm import terminal


def export(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("lit-llm export", description="Write a checkpoint as a transformers model.")
    parser.add_argument("checkpoint", type=Path, help="a checkpoint, or a run folder for its last one")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--adapter", action="store_true", help="write the LoRA adapter alone, for peft")
    parser.add_argument("--pretrained", help="where a LoRA run's base model is now, if it has moved")
    options = parser.parse_args(arguments)

    from lit_llm.cli.quiet import quiet_libraries
    from lit_llm.cli.run_folder import RunFolder
    from lit_llm.export.writing import require_vacant
    from lit_llm.objectives.sft import SFTModule

    quiet_libraries()
    require_vacant(options.folder)
    checkpoint = RunFolder(options.checkpoint).last if options.checkpoint.is_dir() else options.checkpoint
    moved = {"pretrained": options.pretrained} if options.pretrained else {}
    module = SFTModule.load_from_checkpoint(checkpoint, **moved)  # the objective has no part in an export
    (module.export_adapter if options.adapter else module.export)(options.folder)
    terminal.out.print(f"The {'adapter' if options.adapter else 'model'} is in {options.folder}")
