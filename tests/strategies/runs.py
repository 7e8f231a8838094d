"""The command lines that every strategy is held to."""

from tests.running import CONFIGS, command

SGD = (
    "--model.optimizer.name sgd --model.optimizer.lr 0.1 --model.optimizer.momentum 0.9 --model.schedule.name constant"
)
OBJECTIVES = {
    "sft": "--data.sources chats.jsonl --data.val_sources chats.jsonl",
    "dpo": "--model DPOModule --data PreferenceData --data.sources pairs.jsonl --data.val_sources pairs.jsonl",
    "kto": "--model KTOModule --data FeedbackData --data.sources feedback.jsonl --data.val_sources feedback.jsonl"
    " --model.undesirable_weight 2",
}
OBJECTIVES["orpo"] = f"{OBJECTIVES['dpo']} --model.loss orpo"
TUNINGS = {
    "full": "",
    "lora": "--model.tuning LoRA",
    "rotation": "--model.tuning Rotation --model.tuning.max_active_params 13000 --model.tuning.every_n_steps 1",
    "slices": "--model.tuning Rotation --model.tuning.max_active_params 8000",
}


def line(model, objective="sft", tuning="full", optimizer=SGD):
    """Ten rows in steps of three: with accumulation, and a last step that has fewer examples than there are ranks."""
    return f"""fit {OBJECTIVES[objective]} --model.pretrained {model} {TUNINGS[tuning]} {optimizer}
        --data.global_batch_size 3 --trainer.accelerator cpu --trainer.accumulate_grad_batches 2"""


def overlay(name):
    return f"--config {CONFIGS}/strategies/{name}.yaml"


def alone(arguments, folder="alone"):
    assert command(f"{arguments} --trainer.default_root_dir {folder}") == 0
    return folder
