"""Tokenizer options, and models that cannot be loaded."""

import json
import os
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, T5Config

from lit_llm import SFTData, SFTModule, UserError
from tests import plain, tiny
from tests.running import fit

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

open("it_ran", "w").close()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def first_loss(module, source="chats.jsonl"):
    return fit(module, SFTData(source), max_steps=1)["train/loss"][0]


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_separate_tokenizer_is_trained_with_and_exported(rows):
    tiny.tokenizer().save_pretrained("other")
    module = SFTModule(tiny.saved("model", template="{{ raise_exception('the wrong one') }}"), tokenizer="other")

    assert first_loss(module) == pytest.approx(plain.sft_loss(tiny.model(), rows).item(), abs=1e-5)
    module.export("out")
    assert AutoTokenizer.from_pretrained("out").chat_template == tiny.TEMPLATE


def test_a_new_end_token_gets_a_row_ends_each_text_and_stops_the_export():
    module = SFTModule(tiny.saved("model", vocab_size=260), special_tokens={"eos_token": "<stop>"})

    first_loss(module, tiny.write("texts.jsonl", [{"text": "red sky"}]))

    assert module.data.prepared.splits["train"][0].sequences[0].ids[-1] == 260
    module.export("out")
    exported = AutoModelForCausalLM.from_pretrained("out")
    assert exported.config.vocab_size == 261 and exported.generation_config.eos_token_id[0] == 260
    assert AutoTokenizer.from_pretrained("out").eos_token == "<stop>"


@pytest.mark.parametrize(("rows_before", "rows_after"), [(260, 262), (264, 264)])
def test_embeddings_grow_for_added_tokens_and_never_shrink(rows_before, rows_after, rows):
    folder = tiny.saved("model", vocab_size=rows_before)
    module = SFTModule(folder, added_tokens=["river", "seven", "<|end|>"], optimizer={"lr": 0})

    first_loss(module)

    weight = module.model.get_input_embeddings().weight
    assert len(weight) == rows_after
    assert weight[:260].equal(AutoModelForCausalLM.from_pretrained(folder).get_input_embeddings().weight[:260])


def test_without_resizing_only_data_that_needs_a_missing_row_is_refused(rows):
    folder = tiny.saved("model", vocab_size=260)
    unused = SFTModule(folder, special_tokens={"pad_token": "<pad>"}, resize_embeddings=False)

    first_loss(unused)

    assert len(unused.model.get_input_embeddings().weight) == 260
    with pytest.raises(UserError, match=r"the token river.*resize_embeddings is false"):
        first_loss(SFTModule(folder, added_tokens=["river"], resize_embeddings=False))


def test_a_tokenizer_that_is_passed_in_is_left_as_it_was(llama):
    tokenizer = tiny.tokenizer()

    assert len(SFTModule(llama, tokenizer=tokenizer, added_tokens=["river"]).tokenizer) == 261
    assert len(tokenizer) == 260


def test_revision_and_cache_dir_choose_the_weights_and_the_tokenizer(rows, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repository = Path("hub/models--someone--tiny")
    (repository / "refs").mkdir(parents=True)
    for seed, (branch, template) in enumerate({"main": "{{ raise_exception('main') }}", "v1": tiny.TEMPLATE}.items()):
        (repository / "refs" / branch).write_text(str(seed) * 40)
        tiny.saved(repository / "snapshots" / (str(seed) * 40), template=template, seed=seed)

    loss = first_loss(SFTModule("someone/tiny", revision="v1", cache_dir="hub"))

    assert loss == pytest.approx(plain.sft_loss(tiny.model(seed=1), rows).item(), abs=1e-5)


def test_a_models_own_code_runs_only_if_it_is_trusted(rows, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    Path(tiny.saved("model"), "own.py").write_text(OWN_CODE)
    edit_config(
        "model", model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )

    with pytest.raises(UserError, match=r"set model\.trust_remote_code"):
        first_loss(SFTModule("model"))
    assert not Path("it_ran").exists()

    loss = first_loss(SFTModule("model", trust_remote_code=True))
    assert Path("it_ran").exists()
    assert loss == pytest.approx(plain.sft_loss(tiny.model(), rows).item(), abs=1e-5)


DAMAGED_FOLDERS = {
    "no config": (lambda: Path("model/config.json").unlink(), "cannot load the model model"),
    "broken config": (lambda: Path("model/config.json").write_text("{"), "not a valid JSON"),
    "unknown type": (lambda: edit_config("model", model_type="novel"), "novel"),
    "not causal": (lambda: T5Config().save_pretrained("model"), "not a causal language model"),
    "no weights": (lambda: Path("model/model.safetensors").unlink(), "model.safetensors"),
    "cut weights": (lambda: os.truncate("model/model.safetensors", 5000), "cannot load the model model"),
    "missing layer": (lambda: edit_config("model", num_hidden_layers=3), r"such as model\.layers\.2\."),
    "no tokenizer": (lambda: [path.unlink() for path in Path("model").glob("tokenizer*")], "tokenizer"),
    "an adapter": (lambda: Path("model/adapter_config.json").write_text("{}"), "holds an adapter"),
}


@pytest.mark.parametrize("case", DAMAGED_FOLDERS)
def test_a_folder_that_cannot_be_loaded_is_refused_in_one_line(case, llama, rows):
    shutil.copytree(llama, "model")
    damage, cause = DAMAGED_FOLDERS[case]
    damage()

    with pytest.raises(UserError, match=cause) as refusal:
        first_loss(SFTModule("model"))
    assert "\n" not in str(refusal.value)


def test_an_unknown_role_of_a_special_token_is_refused(llama, rows):
    with pytest.raises(UserError, match=r'no role "eos".*eos_token'):
        first_loss(SFTModule(llama, special_tokens={"eos": "<stop>"}))
