import pytest
from peft import IA3Config, LoraConfig, get_peft_model

from lit_llm import Run, SFTData, SFTModule, UserError
from tests import tiny
from tests.running import command


def trained_shapes(model):
    return {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize(
    "settings",
    [{}, {"r": 4, "target_modules": ["q_proj", "up_proj"], "rank_pattern": {"up_proj": 2}, "use_dora": True}],
)
def test_a_lora_config_adapts_what_peft_adapts_and_its_run_resumes_by_folder(settings, llama, rows):
    module = SFTModule(llama, tuning=LoraConfig(**settings, lora_alpha=3))

    Run(module, SFTData("chats.jsonl"), "run").fit()

    assert trained_shapes(module.model) == trained_shapes(get_peft_model(tiny.model(), LoraConfig(**settings)))
    assert LoraConfig.from_pretrained("run/adapter").lora_alpha == 3
    assert command("fit --trainer.default_root_dir run --ckpt_path last --trainer.max_epochs 2") == 0


@pytest.mark.parametrize(("given", "named"), [(IA3Config(), "IA3Config"), (LoraConfig(task_type="SEQ_CLS"), "SEQ_CLS")])
def test_what_is_no_tuning_is_refused(given, named, llama):
    with pytest.raises(UserError, match=named):
        SFTModule(llama, tuning=given)
