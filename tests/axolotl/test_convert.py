"""The configs here are written for these tests, in the manner of Axolotl's."""

import json
import random
import re
from pathlib import Path

import pytest
import yaml

from lit_llm import UserError
from lit_llm.axolotl.convert import convert
from lit_llm.axolotl.writing import config_text
from lit_llm.cli.main import main
from lit_llm.cli.parsing import CommandLine
from tests import tiny
from tests.data.preparing import texts
from tests.plain import TOKENIZER
from tests.running import command

LEAST = {"base_model": "owner/model", "datasets": [{"path": "owner/rows", "type": "alpaca"}]}
QLORA = """
base_model: owner/model
model_type: LlamaForCausalLM
plugins: [axolotl.integrations.liger.LigerPlugin]
liger_rope: true
adapter: qlora
load_in_4bit: true
lora_r: 32
lora_alpha: 64
lora_dropout: 0.05
lora_target_modules: [q_proj, v_proj]
lora_model_dir:
special_tokens: {pad_token: <pad>}
chat_template: llama3
datasets:
  - {path: owner/chats, name: en, split: "train[:5%]", type: chat_template, field_messages: talk, train_on_eos: turn}
val_set_size: 0.05
sequence_len: 1024
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
num_epochs: 3
optimizer: paged_adamw_8bit
learning_rate: 2e-4
lr_scheduler: linear
warmup_steps: 10
evals_per_epoch: 4
saves_per_epoch: 1
bf16: auto
gradient_checkpointing: true
flash_attention: true
loss_watchdog_threshold: 5.0
comet_api_key: a-secret-value
wandb_project: tickets
output_dir: ./out
"""


def settings(keys="{}", gpus=None):
    conversion = convert(LEAST | yaml.safe_load(keys), gpus)
    assert not conversion.refused
    return {name: translated.value for name, translated in conversion.settings.items()}


def converted(config, capsys):
    Path("axolotl.yml").write_text(config if isinstance(config, str) else yaml.safe_dump(config))
    assert main(["convert", "axolotl.yml"]) == 0
    said = capsys.readouterr()
    Path("ours.yaml").write_text(said.out)
    return said


def test_distillation_converts_and_asks_for_the_teacher_that_axolotl_never_names(capsys):
    rows = {"path": "a/b", "type": "axolotl.integrations.kd.chat_template", "logprobs_field": "logprobs"}
    keys = {"plugins": ["axolotl.integrations.kd.KDPlugin"], "kd_trainer": True, "kd_temperature": 2, "kd_beta": 1}

    said = converted(LEAST | keys | {"kd_alpha": 0.8, "kd_ce_alpha": 0.2, "datasets": [rows]}, capsys)

    assert "add model.teacher" in " ".join(said.err.split())
    module = CommandLine("fit", ["--config=ours.yaml", "--model.teacher=owner/large"]).model
    expected = {"teacher": "owner/large", "divergence": "reverse", "temperature": 2, "sft_weight": 0.25, "top_k": None}
    assert module.objective_settings.items() >= expected.items()
    assert main(["check", "--config=ours.yaml"]) == 1
    assert "model.teacher is not set" in capsys.readouterr().err


def test_a_config_passes_print_config_with_its_values_and_names_each_key(capsys):
    said = converted(QLORA, capsys)

    with pytest.raises(SystemExit):
        main(["fit", "--config", "ours.yaml", "--print_config"])
    printed = yaml.safe_load(capsys.readouterr().out)
    model, data = printed["model"]["init_args"], printed["data"]["init_args"]
    lora = {"r": 32, "alpha": 64, "dropout": 0.05, "target_modules": ["q_proj", "v_proj"], "quantize": "int4"}
    assert model["tuning"]["init_args"].items() >= lora.items()
    assert model["optimizer"].items() >= {"name": "adamw_8bit", "lr": 2e-4}.items()
    assert model["schedule"].items() >= {"name": "linear", "warmup_steps": 10}.items()
    assert (
        data.items() >= {"holdout": 0.05, "max_length": 1024, "overflow": "drop", "global_batch_tokens": 8192}.items()
    )
    assert data["sources"][0].items() >= {"path": "owner/chats", "subset": "en", "split": "train[:5%]"}.items()
    assert printed["trainer"].items() >= {"max_epochs": 3, "val_check_interval": 0.25}.items()
    assert printed["tracking"].items() >= {"wandb": True, "project": "tickets"}.items()

    given = yaml.safe_load(QLORA)
    named = set(re.findall(r"\w+", " ".join(re.findall(r"#.*", said.out))))
    assert named >= {*given, *given["datasets"][0]} and "a-secret-value" not in said.out
    for key in ("optimizer", "chat_template", "evals_per_epoch", "saves_per_epoch"):
        assert f"# - {key}: " in said.out and f"Warning: {key}: " in said.err


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("{}", {"data.max_length": 512, "data.global_batch_size": 1, "model.schedule.warmup_ratio": 0.03}),
        ("{}", {"data.chat_template": "alpaca", "model.tuning.class_path": None, "trainer.precision": None}),
        ("{adapter: , lora_r: 8}", {"model.tuning.class_path": None, "model.tuning.r": None}),
        ("{adapter: lora, load_in_8bit: true, lora_target_linear: true}", {"model.tuning.quantize": "int8"}),
        (
            "{train_on_inputs: true, excess_length_strategy: truncate}",
            {"data.score": "all", "data.overflow": "truncate"},
        ),
        ("{max_steps: 50, num_epochs: 2}", {"trainer.max_steps": 50, "trainer.max_epochs": None}),
        ("{max_steps: 50, save_steps: 0.1}", {"checkpoint.every_n_steps": 5}),
        ("{num_epochs: 1.5}", {"trainer.max_epochs": 2, "trainer.limit_train_batches": 0.75}),
        ("{warmup_steps: 0.1}", {"model.schedule.warmup_ratio": 0.1}),
        ("{lr_scheduler: constant, warmup_steps: 5}", {"model.schedule.warmup_steps": None}),
        ("{learning_rate: 1e-4, cosine_min_lr_ratio: 0.1}", {"model.schedule.min_lr": 1e-5}),
        (
            "{adam_beta2: 0.95, max_grad_norm: 0}",
            {"model.optimizer.betas": [0.9, 0.95], "trainer.gradient_clip_val": 0},
        ),
        ("{evals_per_epoch: 4}", {"trainer.val_check_interval": None}),
        ("{val_set_size: 9, eval_steps: 5, early_stopping_patience: 2}", {"export.checkpoint": "best"}),
        ("{sequence_len: '64', bf16: 'false'}", {"data.max_length": 64, "trainer.precision": "32-true"}),
        ("{model_quantization_config: Mxfp4Config}", {"model.pretrained": "owner/model"}),
        ("{bf16: false}", {"trainer.precision": "32-true"}),
        ("{bf16: auto, fp16: true}", {"trainer.precision": "16-mixed"}),
        ("{hub_model_id: me/model}", {"export.hub_repo": "me/model"}),
        ("{wandb_project: a, wandb_mode: disabled}", {"tracking.wandb": None}),
        ("{unfrozen_parameters: ['^model.language_model.*', '^lm_head.*']}", {"model.tuning.class_path": None}),
        ("{use_ray: true, ray_num_workers: 4}", {"ray.num_workers": 4, "data.global_batch_size": 4}),
        ("{dp_shard_size: 4, dp_replicate_size: 2}", {"trainer.strategy.shard_size": 4, "data.global_batch_size": 8}),
        ("{fsdp: [shard_grad_op]}", {"trainer.strategy.reshard_after_forward": False}),
        ("{fsdp_config: {fsdp_offload_params: true}}", {"trainer.strategy.cpu_offload": True}),
        ("{fsdp_config: {activation_checkpointing: true}}", {"model.gradient_checkpointing": True}),
        ("{deepspeed: a/zero3_bf16_cpuoffload_params.json}", {"trainer.strategy.offload_parameters": True}),
        ("{kd_trainer: false, kd_alpha: 0.9}", {"model.class_path": "SFTModule", "model.sft_weight": None}),
        ("{kd_trainer: true, kd_beta: 0.5}", {"model.divergence": "jsd", "model.sft_weight": 0}),
        ("{kd_trainer: true, kd_online_server_base_url: a, kd_online_topk: 20}", {"model.top_k": 20}),
        ("{tensor_parallel_size: 2}", {"trainer.strategy.tensor": 2}),
        ("{fsdp: [full_shard], adapter: qlora}", {"trainer.strategy.class_path": "lit_llm.FSDP"}),
        ("{adapter: lora, lora_model_dir: sft}", {"model.tuning.init_from": "sft"}),
        # What cannot run together here is changed, and not refused.
        (
            "{deepspeed: zero2.json, adapter: qlora}",
            {"trainer.strategy.class_path": None, "model.tuning.quantize": "int4"},
        ),
        ("{fsdp: [full_shard], optimizer: adamw_bnb_8bit}", {"model.optimizer.name": "adamw"}),
        ("{deepspeed: zero2.json, fp16: true}", {"trainer.precision": "bf16-mixed"}),
    ],
)
def test_keys_become_settings(keys, expected):
    found = settings(keys)

    assert {name: found.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("rl: dpo, rl_beta: 0.3, dpo_label_smoothing: 0.1", {"loss": "sigmoid", "beta": 0.3, "label_smoothing": 0.1}),
        ("rl: dpo, dpo_loss_type: [hinge, sft], dpo_loss_weights: [0.5, 2]", {"dpo_weight": 0.5, "sft_weight": 2}),
        ("rl: ipo, trl: {beta: 0.2}", {"loss": "ipo", "beta": 0.2}),
        ("rl: simpo, simpo_gamma: 1.5", {"loss": "simpo", "target_margin": 1.5, "sft_weight": 1}),
        ("rl: orpo, orpo_alpha: 0.2", {"loss": "orpo", "beta": 0.2}),
    ],
)
def test_preference_losses_keep_their_settings(keys, expected):
    found = settings(f"{{{keys}, datasets: [{{path: a/b, type: chatml.intel}}]}}")

    assert (found["model.class_path"], found["data.class_path"]) == ("DPOModule", "PreferenceData")
    assert {name: found[f"model.{name}"] for name in expected} == expected


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ("{deepspeed: zero2.json, adapter: qlora}", "deepspeed"),
        ("{fsdp: [full_shard], optimizer: adamw_bnb_8bit}", "optimizer"),
        ("{deepspeed: missing.json}", "deepspeed"),
        ("{base_model: owner/model-GPTQ}", "base_model"),
        ("{num_epochs: 1.5}", "num_epochs"),
        ("{datasets: [{path: a/b, type: alpaca}, {path: a/c, type: chat_template}]}", "datasets"),
    ],
)
def test_a_nearest_setting_is_never_silent(keys, key, capsys):
    said = converted(LEAST | yaml.safe_load(keys), capsys)

    assert f"# - {key}: " in said.out.partition("seed_everything")[0] and f"Warning: {key}: " in said.err


def test_a_step_grows_with_the_gpus_that_get_different_rows():
    keys = "{micro_batch_size: 2, gradient_accumulation_steps: 3, context_parallel_size: 2}"

    assert settings(keys, gpus=8)["data.global_batch_size"] == 2 * 3 * 4
    with pytest.raises(UserError, match="3 GPUs cannot be split into groups of 2"):
        settings(keys, gpus=3)


@pytest.mark.parametrize(
    ("dataset", "sources"),
    [
        ({"path": "a/b", "data_files": "x.jsonl"}, [{"path": "a/b", "data_files": ["x.jsonl"], "split": "train"}]),
        ({"path": "json", "data_files": ["x.jsonl", "y.jsonl"]}, [{"path": "x.jsonl"}, {"path": "y.jsonl"}]),
        ({"path": "data/x.jsonl", "ds_type": "json", "split": "train"}, [{"path": "data/x.jsonl"}]),
    ],
)
def test_files_are_found_where_axolotl_finds_them(dataset, sources):
    found = settings(json.dumps({"datasets": [dataset | {"type": "completion"}]}))["data.sources"]

    assert [source.value for source in found] == [source | {"format": "text"} for source in sources]


CHAT = "<|user|>q<|end|>\n<|assistant|>{}<|end|>\n"
CHATML = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
ASKED = {"role": "user", "content": "q"}
SIDES = {side: [ASKED, {"role": "assistant", "content": side}] for side in ("chosen", "rejected")}


@pytest.mark.parametrize(
    ("keys", "row", "expected"),
    [
        (
            "{type: jeopardy}",
            {"question": "q", "category": "c", "answer": "a"},
            ["### Instruction:\nq\n\n### Input:\nc\n\n### Response:\nwhat is a<|end|>"],
        ),
        (
            "{type: chat_template, field_messages: talk, roles: {user: [client], assistant: [bot]}}",
            {"talk": [{"from": "client", "value": "q"}, {"from": "bot", "value": "a"}]},
            [CHAT.format("a")],
        ),
        ("{type: completion, field: body}", {"body": "a", "text": "b"}, ["a<|end|>"]),
        (
            """{type: {system_prompt: '{S}', field_instruction: x, field_output: y, format: "[{instruction}]\\n"}}""",
            {"x": "q", "y": "a"},
            ["{S}[q]\na<|end|>"],
        ),
        (
            "{type: chat_template.default, field_messages: talk, field_chosen: good}",
            {"talk": [ASKED], "good": SIDES["chosen"][1], "rejected": SIDES["rejected"][1]},
            [CHAT.format("chosen"), CHAT.format("rejected")],
        ),
        ("{type: chat_template.argilla}", {"prompt": "q", **SIDES}, [CHAT.format("chosen"), CHAT.format("rejected")]),
        ("{type: chatml.ultra}", {"prompt": "q", **SIDES}, [CHATML.format("chosen"), CHATML.format("rejected")]),
        (
            "{type: {field_prompt: x, prompt_format: 'Q {prompt} A ', chosen_format: '{chosen}!'}}",
            {"x": "q", "chosen": "a", "rejected": "b"},
            ["Q q A a!<|end|>", "Q q A b<|end|>"],
        ),
    ],
)
def test_a_data_set_s_type_gives_the_text_that_axolotl_trains_on(keys, row, expected, llama, capsys):
    dataset = yaml.safe_load(keys) | {"path": tiny.write("rows.jsonl", [row])}
    converted({"base_model": llama, "datasets": [dataset], "rl": "dpo" if len(expected) == 2 else None}, capsys)

    found = texts(CommandLine("fit", ["--config=ours.yaml"]).datamodule.prepare(TOKENIZER))

    assert [text[-len(ending) :] for text, ending in zip(found, expected, strict=True)] == expected


@pytest.mark.parametrize(
    ("kind", "row", "expected"),
    [
        ("chatml.intel", {"question": "q", "completion": "rejected", "label": False}, CHATML.format("rejected")),
        (
            "chatml.argilla_chat",
            {"prompt": "x", "completion": SIDES["rejected"], "label": 0},
            CHATML.format("rejected"),
        ),
        (
            {"field_completion": "y", "field_label": "z", "prompt_format": "Q {prompt} A "},
            {"prompt": "q", "y": "a", "z": False},
            "Q q A a<|end|>",
        ),
    ],
)
def test_kto_keeps_its_settings_its_text_and_its_labels(kind, row, expected, llama, capsys):
    keys = {"rl": "kto", "rl_beta": 0.5, "kto_desirable_weight": 0.2, "kto_undesirable_weight": 0}
    dataset = {"path": tiny.write("rows.jsonl", [row]), "type": kind}
    said = converted({"base_model": llama, "datasets": [dataset], **keys}, capsys)

    cli = CommandLine("fit", ["--config=ours.yaml"])

    prepared = cli.datamodule.prepare(TOKENIZER)
    assert (cli.model.beta, cli.model.desirable_weight, cli.model.undesirable_weight) == (0.5, 0.2, 1)
    assert texts(prepared) == [expected]
    assert prepared.splits["train"].label_counts() == (0, 1)
    assert "over the whole step" in said.out


@pytest.mark.slow
def test_a_converted_config_trains(llama, rows, capsys):
    dataset = {"path": "chats.jsonl", "type": "chat_template"}
    changes = {"base_model": llama, "datasets": [dataset], "val_set_size": 2, "sequence_len": 256, "num_epochs": 1}
    changes |= {"adapter": "lora", "load_in_4bit": False, "optimizer": "paged_adamw_32bit", "wandb_project": None}
    converted(yaml.safe_load(QLORA) | changes, capsys)

    assert command("fit --config ours.yaml") == 0

    assert json.loads(Path("out/adapter/adapter_config.json").read_text())["r"] == 32


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("{rl: grpo, trl: {num_generations: 4}}", "rl, trl: online reinforcement learning"),
        ("{neftune_noise_alpha: 5, lisa_n_layers: 2}", "lisa_n_layers: LISA.*\n  neftune_noise_alpha: NEFTune"),
        ("{processor_type: AutoProcessor}", "processor_type: training on images"),
        ("{model_type: AutoModelForSequenceClassification}", "model_type: reward models"),
        ("{plugins: [mine.OwnLoss]}", "plugins: the plugin OwnLoss"),
        ("{liger_use_token_scaling: true}", "losses that weigh tokens"),
        ("{kd_trainer: true, kd_beta: 0.3}", "kd_beta: an uneven mixture"),
        ("{kd_trainer: true, kd_normalize_topk: true}", "kd_normalize_topk: renormalising"),
        ("{kd_trainer: true, kd_online_server_base_url: a, kd_temperature_min: 1}", "kd_temperature_min: a schedule"),
        ("{kd_trainer: true, kd_alpha: 0}", "kd_alpha must be above 0"),
        ("{optimizer: muon}", "the optimizer muon"),
        ("{lr_scheduler: rex}", "the schedule rex"),
        ("{load_in_4bit: true}", "a quantised model without an adapter"),
        ("{adapter: lora, lora_target_linear: true, lora_target_modules: [lm_head]}", "list each layer's name"),
        ("{unfrozen_parameters: [lm_head]}", "freezing weights by name"),
        ("{learning_rte: 0.1}", r"learning_rte: an unknown key; did you mean learning_rate\?"),
        ("{datasets: [{path: a/b, type: mine.transform}]}", r"datasets\[0\].type: the data set type mine.transform"),
        ("{datasets: [{path: a/b, type: chat_template, roles_to_train: [user]}]}", "learning other turns"),
        ("{datasets: [{path: a/b, type: chat_template, message_field_role: who}]}", 'role under "who"'),
        ("{datasets: [{path: a.jsonl, type: alpaca, split: 'train[:5]'}]}", "a slice of a local file"),
        ("{datasets: [{path: a/b, type: {format: '{question}'}}]}", "may hold only {instruction}"),
        ("{datasets: [a.jsonl]}", r"datasets\[0\] must be a mapping"),
        ("{datasets: }", "has no datasets"),
        ("{learning_rate: fast}", "learning_rate must be a number, not 'fast'"),
        ("{micro_batch_size: 0}", "micro_batch_size must be above 0"),
        ("{base_model: }", "is no Axolotl config"),
        ("{model: {}, data: {}}", "is a lit-llm config already"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name_and_nothing_is_printed(keys, cause, capsys):
    Path("axolotl.yml").write_text(yaml.safe_dump(LEAST | yaml.safe_load(keys)))

    assert main(["convert", "axolotl.yml"]) == 1

    said = capsys.readouterr()
    assert not said.out and re.search(cause, said.err)


def test_a_file_that_is_missing_or_no_yaml_is_refused(capsys):
    Path("broken.yml").write_text("base_model: a\n  b: [")

    assert main(["convert", "missing.yml"]) == main(["convert", "broken.yml"]) == 1

    assert re.search(r"missing.yml cannot be read.*\n.*broken.yml, line 2: this is not valid", capsys.readouterr().err)


def test_text_stays_text_and_never_becomes_a_setting():
    text = "{{ a }} # 'b' \"c\"\nckpt_path: é\u2028x"
    dataset = {"path": "a/b", "type": "chat_template", "chat_template": "jinja", "chat_template_jinja": text}
    conversion = convert(LEAST | {"datasets": [dataset], "deepspeed": text, "fsdp_config": {text: 1}, text: None})

    ours = yaml.safe_load(config_text(conversion, text))

    assert ours["data"]["init_args"]["chat_template"] == text and "ckpt_path" not in ours


def test_no_value_of_any_key_ends_in_a_traceback():
    draw = random.Random(0)
    sources = "".join(file.read_text() for file in (Path(__file__).parents[2] / "lit_llm/axolotl").glob("*.py"))
    keys = sorted(set(re.findall(r'"([a-z][a-z\d_]+)"', sources)))
    values = [None, True, False, 0, -1, 3, 0.5, float("inf"), "", "auto", "dpo", [], [1], ["a"], {}, {"a": [1]}, {1: 2}]
    kinds = ["alpaca", "chat_template", "chatml.intel", {}]
    outcomes = set()

    for key in keys:
        for value in draw.sample(values, 2):
            dataset = {"path": "a/b", "type": draw.choice(kinds)}
            config = LEAST | {"datasets": [dataset], "adapter": "lora", "rl": draw.choice([None, "dpo", "kto"])}
            draw.choice([config, config, dataset])[key] = value
            try:
                outcomes.add(type(config_text(convert(config), "a.yml")))
            except UserError:
                outcomes.add(UserError)

    assert outcomes == {str, UserError}
