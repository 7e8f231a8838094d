import copy
import re
import shutil
from functools import wraps
from importlib.util import find_spec
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaForCausalLM

from lit_llm import DistillModule, LoRA, Rotation, SFTData, UserError
from lit_llm.checkpoint.format import Checkpoint
from lit_llm.model import scoring
from tests import families, plain, tiny, video
from tests.ranks import on_ranks
from tests.running import SGD, assert_same_folders, assert_same_run, board, command, fit, rarely, trainer, weights
from tests.strategies import runs

LARGER = {"seed": 1, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 3}
EVERYTHING = {"divergence": "jsd", "temperature": 2.0, "sft_weight": 0.3, "top_k": 20}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.saved(tmp_path_factory.mktemp("teacher"), **LARGER)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def in_order(**settings):
    return SFTData("chats.jsonl", **{"global_batch_size": 4, "shuffle": False} | settings)


def line(student, teacher, extra=""):
    loss = " ".join(f"--model.{name} {value}" for name, value in EVERYTHING.items())
    return f"""--model DistillModule --model.pretrained {student} --model.teacher {teacher} {loss} {runs.SGD}
        --data.sources chats.jsonl --data.val_sources chats.jsonl --data.global_batch_size 4 --data.shuffle false
        --trainer.accelerator cpu --trainer.default_root_dir run {extra}"""


def assert_folder_holds_the_plain_loop_s_run(student, teacher, rows):
    model = load(student)
    loss_of = plain.distill_loss(load(teacher), **EVERYTHING)
    losses, _ = plain.train(model, rows, 4, loss_of=loss_of)

    assert list(board("run")["train/loss"].values()) == pytest.approx(losses, abs=2e-5)
    assert board("run")["val/loss"][3] == pytest.approx(loss_of(model, rows).item(), abs=2e-5)
    for name, weight in weights("run").items():
        torch.testing.assert_close(weight, model.state_dict()[name], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({}, 10_000),
        ({"divergence": "reverse", "temperature": 0.7}, 1),
        (EVERYTHING, 200),
        rarely({"divergence": "jsd"}, 1),
        rarely({"top_k": 1, "sft_weight": 1.0}, 10_000),
    ],
    ids=str,
)
def test_three_steps_equal_a_plain_loop_with_any_micro_batch_size(settings, tokens, llama, teacher, rows):
    module = DistillModule(llama, teacher=teacher, **settings, **SGD)
    expected = load(llama)

    curves = fit(module, in_order(micro_batch_tokens=tokens))

    steps = plain.train(expected, rows, 4, loss_of=plain.distill_loss(load(teacher), **settings))
    assert_same_run(curves, module.model, steps, expected)


@pytest.mark.parametrize(
    ("family", "rows_of_student", "teacher_family", "rows_of_teacher"),
    [
        ("gemma2", 272, "cohere", 260),  # a soft cap, and a logit scale
        rarely("granite", 260, "gemma2", 272),
        rarely("phi", 264, "qwen3_moe", 288),  # a bias in the head
        rarely("qwen3_moe", 264, "phi", 264),
        rarely("lfm2", 264, "bamba", 264),
        rarely("llama", 264, "bloom", 264),  # the plain path
        rarely("bloom", 264, "llama", 264),
    ],
)
def test_the_models_may_differ_in_family_and_padding(family, rows_of_student, teacher_family, rows_of_teacher, rows):
    student = tiny.saved("student", family, vocab_size=rows_of_student)
    teacher = tiny.saved("teacher", teacher_family, vocab_size=rows_of_teacher, seed=1)
    module = DistillModule(student, teacher=teacher, temperature=0.5, sft_weight=0.2, **SGD)
    expected = load(student)

    curves = fit(module, in_order())

    loss_of = plain.distill_loss(load(teacher), temperature=0.5, sft_weight=0.2)
    assert_same_run(curves, module.model, plain.train(expected, rows, 4, loss_of=loss_of), expected)


class CopyAtStart(L.Callback):
    def on_fit_start(self, trainer, module):
        self.model = copy.deepcopy(module.model)


@pytest.mark.parametrize("targets", [["q_proj", "lm_head"], rarely("all-linear")], ids=str)
def test_lora_equals_a_plain_loop_on_peft_s_model(targets, teacher, rows):
    student = tiny.saved("student", tie_word_embeddings=False)
    module = DistillModule(student, teacher=teacher, tuning=LoRA(target_modules=targets), **EVERYTHING, **SGD)
    start = CopyAtStart()

    curves = fit(module, in_order(), callbacks=[start])

    steps = plain.train(start.model, rows, 4, loss_of=plain.distill_loss(load(teacher), **EVERYTHING))
    assert_same_run(curves, module.model, steps, start.model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tuning", "precision"),
    [
        (Rotation(13000, every_n_steps=1, quantize_inactive=True), "32-true"),
        rarely(Rotation(13000, every_n_steps=1), "bf16-mixed"),
        rarely(LoRA(quantize="int8"), "32-true"),
        rarely(LoRA(), "bf16-true"),
        (None, "bf16-mixed"),
    ],
    ids=str,
)
def test_other_tunings_and_precisions_start_near_the_plain_loss_and_lower_it(tuning, precision, llama, teacher, rows):
    module = DistillModule(llama, teacher=teacher, tuning=tuning, gradient_checkpointing=True, optimizer={"lr": 3e-3})

    losses = fit(module, in_order(global_batch_size=10), max_epochs=5, precision=precision)["train/loss"]

    assert losses[0] == pytest.approx(plain.distill_loss(load(teacher))(load(llama), rows).item(), rel=0.02)
    assert losses[-1] < 0.97 * losses[0]


@pytest.mark.slow
def test_fp16_with_a_scaled_loss_stays_near_the_plain_loop(llama, teacher, rows):
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))

    curves = fit(DistillModule(llama, teacher=teacher, **SGD), in_order(), plugins=precision)

    losses, norms = plain.train(load(llama), rows, 4, loss_of=plain.distill_loss(load(teacher)))
    assert curves["train/loss"] == pytest.approx(losses, rel=0.005)
    assert curves["train/grad_norm"] == pytest.approx(norms, rel=0.01)


def test_the_metrics_are_means_over_the_target_tokens(llama, teacher, rows):
    module = DistillModule(llama, teacher=teacher, temperature=2.0)
    student, targets = plain.target_logits(load(llama), rows)
    taught, _ = plain.target_logits(load(teacher), rows)
    divergence = plain.divergences(student, taught, temperature=2.0).mean()

    (found,) = trainer().validate(module, datamodule=in_order(val_sources="chats.jsonl"), verbose=False)

    expected = {
        "loss": 4 * divergence,
        "divergence": divergence,
        "cross_entropy": F.cross_entropy(student, targets),
        "token_accuracy": (student.argmax(-1) == targets).float().mean(),
        "teacher_accuracy": (taught.argmax(-1) == targets).float().mean(),
        "teacher_agreement": (taught.argmax(-1) == student.argmax(-1)).float().mean(),
    }
    assert {name: found[f"val/{name}"] for name in expected} == pytest.approx(
        {name: value.item() for name, value in expected.items()}, abs=1e-5
    )


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("trl"), reason="needs the benchmark extra")
@pytest.mark.parametrize(("divergence", "beta"), [("forward", 0), ("reverse", 1), ("jsd", 0.5)])
def test_one_step_s_loss_is_trl_s(divergence, beta, llama, teacher, rows, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from datasets import Dataset
    from transformers import DataCollatorForSeq2Seq
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    encoded = [plain.encode(row["messages"]) for row in rows]
    theirs = GKDTrainer(
        load(llama),
        load(teacher),
        GKDConfig("trl", lmbda=0, beta=beta, per_device_train_batch_size=10, max_steps=1, use_cpu=True, bf16=False),
        DataCollatorForSeq2Seq(tokenizer),
        Dataset.from_list([{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in encoded]),
        processing_class=tokenizer,
    )

    curves = fit(DistillModule(llama, teacher=teacher, divergence=divergence), in_order(global_batch_size=10))

    assert curves["train/loss"] == pytest.approx([theirs.train().training_loss], abs=1e-5)


class WorkDone(L.Callback, TorchDispatchMode):
    """The tokens that each model embeds in the steps, and the most rows of any tensor as wide as the vocabulary."""

    def __init__(self):
        super().__init__()
        self.tokens = {"student": 0, "teacher": 0}
        self.most_logits = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator is torch.ops.aten.embedding.default:
            self.tokens["student" if result.shape[-1] == 32 else "teacher"] += args[1].numel()
        elif torch.is_tensor(result) and not operator.is_view and result.shape[-1:] == (264,):
            self.most_logits = max(self.most_logits, result.numel() // 264)
        return result

    def on_train_start(self, *_):
        self.__enter__()

    def on_train_end(self, *_):
        self.__exit__(None, None, None)


def test_a_shared_prefix_is_computed_once_in_both_and_logits_come_in_chunks(llama, teacher, monkeypatch):
    monkeypatch.setitem(scoring.CHUNK_LOGITS, "cpu", 2 * 5 * 264)
    prompt = [{"role": "user", "content": tiny.SYSTEM}]
    chats = [{"messages": [*prompt, {"role": "assistant", "content": letter * 20}]} for letter in "abc"]
    tiny.write("chats.jsonl", chats)
    work = WorkDone()

    fit(DistillModule(llama, teacher=teacher), in_order(), callbacks=[work])

    once = len(tiny.SYSTEM) + 4 + 3 * 20
    assert work.tokens == {"student": once, "teacher": once}
    assert work.most_logits == 5


def rounded(folder, bits):
    """The model with its layers' matrices as bitsandbytes gives them back."""
    from bitsandbytes import functional as bnb

    model = load(folder)
    for weight in (weight for weight in model.model.layers.parameters() if weight.ndim == 2):
        if bits == 8:
            weight.data = bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(weight.data.half())[:2])
        else:
            weight.data = bnb.dequantize_4bit(
                *bnb.quantize_4bit(weight.data, quant_type="nf4", compress_statistics=True)
            )
    return model


def saved_in_nf4(folder):
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(folder, quantization_config=nf4).save_pretrained("nf4")
    tiny.tokenizer().save_pretrained("nf4")
    return "nf4"


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "in_its_files"), [(8, False), rarely(4, False), (4, True)])
def test_a_quantised_teacher_teaches_as_its_rounded_weights_would(bits, in_its_files, llama, teacher, rows, capsys):
    settings = {"teacher": teacher, "teacher_quantize": f"int{bits}"}
    if in_its_files:
        settings = {"teacher": saved_in_nf4(teacher)}
    module = DistillModule(llama, **settings, **SGD)
    expected = load(llama)

    curves = fit(module, in_order())

    steps = plain.train(expected, rows, 4, loss_of=plain.distill_loss(rounded(teacher, bits)))
    assert_same_run(curves, module.model, steps, expected)
    assert "dequantised" not in capsys.readouterr().err


class TeacherShards(L.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        layers = module.teacher.forward.model.model.layers
        shards = [weight.to_local() for weight in layers.parameters() if isinstance(weight, DTensor)]
        print(f"The teacher's shards have {sum(shard.nbytes for shard in shards)} bytes.")


SHARDS = f"--trainer.callbacks {__name__}.TeacherShards"


def shard_bytes(printed):
    return max(map(int, re.findall(r"shards have (\d+) bytes", printed)))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", rarely("ddp"), rarely("zero2"), rarely("zero3")])
def test_two_ranks_train_as_a_plain_loop_and_shard_the_teacher_with_the_student(strategy, llama, teacher, rows):
    printed = on_ranks(2, f"fit {line(llama, teacher)} --trainer.strategy {strategy} {SHARDS}")

    assert_folder_holds_the_plain_loop_s_run(llama, teacher, rows)
    whole = sum(weight.nbytes for weight in load(teacher).model.layers.parameters())
    assert shard_bytes(printed) == (whole / 2 if strategy in ("fsdp", "zero3") else 0)


@pytest.mark.exhaustive
def test_a_sharded_teacher_on_the_plain_path_keeps_the_ranks_in_time(llama, rows):
    teacher = tiny.saved("teacher", "bloom")

    on_ranks(2, f"fit {line(llama, teacher)} --trainer.strategy fsdp --data.micro_batch_tokens 200")

    assert_folder_holds_the_plain_loop_s_run(llama, teacher, rows)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "bits"), [("fsdp", 4), rarely("zero3", 8)])
def test_a_teacher_may_be_both_quantised_and_sharded(strategy, bits, llama, teacher, rows):
    arguments = f"fit {line(llama, teacher)} --model.tuning LoRA --model.teacher_quantize int{bits}"

    printed = on_ranks(2, f"{arguments} --trainer.strategy {strategy} {SHARDS}")

    assert_same_folders("run", runs.alone(arguments))
    parameters = sum(weight.numel() for weight in load(teacher).model.layers.parameters())
    assert shard_bytes(printed) == pytest.approx(parameters * bits / 8 / 2, rel=0.2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["Gemma 4 E2B, E4B", "Qwen3.5 MoE", "nf4"])
def test_a_multimodal_or_prequantised_teacher_is_sharded_and_offloaded(kind, llama, teacher, rows):
    teacher = saved_in_nf4(teacher) if kind == "nf4" else families.saved("teacher", kind)
    arguments = f"fit {line(llama, teacher)} --model.tokenizer {teacher}"  # Qwen's class adds a token

    on_ranks(2, f"{arguments} {runs.overlay('fsdp')} --trainer.strategy.cpu_offload true")

    assert_same_folders("run", runs.alone(arguments))


@pytest.mark.slow
def test_a_teacher_sees_features_through_its_own_projector(llama):
    video.write_files()
    shutil.copytree(llama, "teacher")

    def first_loss():
        module = DistillModule(llama, teacher="teacher", projector={"path": "projector.bin"})
        return fit(module, SFTData("chats.jsonl", features="clips.pth"))["train/loss"][0]

    with pytest.raises(UserError, match="the teacher teacher has no projector for the data's features"):
        first_loss()
    shutil.copy("projector.bin", "teacher/mm_projector.bin")
    assert first_loss() == pytest.approx(0, abs=1e-6)
    torch.save(video.projector_weights(), "teacher/mm_projector.bin")
    assert first_loss() > 1e-3


@pytest.mark.slow
def test_a_teacher_with_another_template_gets_a_note(llama, rows, capsys):
    teacher = tiny.saved("teacher", template=tiny.TEMPLATE.replace("\n", " "))

    trainer().validate(DistillModule(llama, teacher=teacher), datamodule=in_order(val_sources="chats.jsonl"))

    assert "To train in the teacher's, set model.tokenizer to teacher" in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_a_resumed_run_is_the_unbroken_one_and_its_card_names_the_teacher(llama, teacher, rows, capsys):
    assert command(f"fit {line(llama, teacher)} --trainer.max_steps 1") == 0
    saved = Checkpoint.read("run/checkpoints/last.ckpt").module_state
    assert saved.keys() == {f"model.{name}" for name in tiny.model().state_dict()}

    assert command(f"fit {line(llama, teacher)} --ckpt_path last") == 0

    assert_folder_holds_the_plain_loop_s_run(llama, teacher, rows)
    said = capsys.readouterr()
    assert "teacher" not in said.err and re.search(r"Teacher +\S+: [\d,]+ parameters, frozen", said.out)
    card = Path("run/model/README.md").read_text()
    assert f"by distillation from {Path(teacher).name}," in card and "divergence: jsd" in card and teacher not in card
    assert DistillModule.load_from_checkpoint("run/checkpoints/last.ckpt").objective_settings == EVERYTHING | {
        "teacher": teacher,
        "teacher_quantize": None,
    }


@pytest.mark.slow
def test_preview_validate_and_evaluate_take_a_distillation_run(llama, teacher, rows, capsys):
    tiny.write("unseen.jsonl", tiny.chats(2, seed=1))
    assert command(f"fit {line(llama, teacher)}") == 0

    assert command("preview --config run/config.yaml") == 0
    assert command("validate --ckpt_path run/checkpoints/last.ckpt") == 0
    assert command("evaluate run --data unseen.jsonl --max_new_tokens 2") == 0

    printed = capsys.readouterr().out
    assert "Target tokens look" in printed and re.search(
        f"divergence +{board('run')['val/divergence'][3]:.6f}", printed
    )
    assert Path("run/evaluation/report.html").exists()


@pytest.mark.slow
def test_a_teacher_whose_weights_have_changed_is_named_on_resuming(llama, rows, capsys):
    teacher = tiny.saved("teacher", seed=1)
    assert command(f"fit {line(llama, teacher)} --trainer.max_steps 1 --export.model false") == 0
    tiny.saved("teacher", seed=2)

    assert command(f"fit {line(llama, teacher)} --trainer.max_steps 2 --export.model false --ckpt_path last") == 0

    said = " ".join(capsys.readouterr().err.split())
    assert re.search(r"from step 2, the digest of the teacher's weights was \w{8} and is \w{8}", said)
    assert "the best checkpoint and patience start afresh" in said


def with_tokens(folder, *tokens):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(tokens))
    tiny.saved(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("student", "teacher", "extra", "cause"),
    [
        ("a", "b", "", "the teacher b has another vocabulary than a: its tokenizer has '<b>' at id 260, and not '<a>'"),
        ("usual", "b", "", "its tokenizer has further tokens, such as '<b>'"),
        ("river", "usual", "", "it lacks 'river', which the data has"),
        ("usual", "short", "", "short was made for 64; lower data.max_length"),
        ("usual", "bare", "", "bare holds no tokenizer; save the model's tokenizer there too"),
        ("usual", "./gone", "", "there is no model folder ./gone"),
        ("usual", "usual", "--trainer.devices 2 --config tensor", "which no rank has under model parallel"),
    ],
)
def test_what_cannot_work_is_refused_by_check_and_before_any_step(student, teacher, extra, cause, rows, check, capsys):
    makers = {
        "a": lambda: with_tokens("a", "<a>"),
        "b": lambda: with_tokens("b", "<b>"),
        "river": lambda: with_tokens("river", "river"),
        "usual": lambda: tiny.saved("usual"),
        "bare": lambda: tiny.model().save_pretrained("bare"),
        "short": lambda: tiny.saved("short", "gpt2", max_position_embeddings=64),
    }
    for name in makers.keys() & {student, teacher}:
        makers[name]()
    arguments = line(student, teacher, extra.replace("--config tensor", runs.overlay("tensor")))

    assert cause in " ".join(check(arguments)["problems"])
    assert command(f"fit {arguments}") == 1
    assert cause in " ".join(capsys.readouterr().err.split()) and not Path("run/checkpoints/last.ckpt").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"divergence": "kl"}, "divergence is one of forward, reverse, jsd, not kl"),
        ({"temperature": 0}, "temperature must be above 0"),
        ({"temperature": float("nan")}, "temperature must be above 0"),
        ({"sft_weight": -1}, "sft_weight must be 0 or more"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"teacher_quantize": "int2"}, "teacher_quantize is int4 or int8"),
        ({"teacher": None}, "the teacher must be a hub name or a folder"),
    ],
)
def test_a_bad_setting_is_named(settings, cause, llama):
    with pytest.raises(UserError, match=cause):
        DistillModule(llama, **{"teacher": llama} | settings)


@pytest.mark.parametrize("inside", ["model/config.json", "adapter_config.json"])
def test_a_run_folder_or_an_adapter_is_no_teacher(inside, llama):
    Path("run", inside).parent.mkdir(parents=True)
    Path("run", inside).touch()

    with pytest.raises(UserError, match="the teacher run is a run folder or an adapter; name a whole model"):
        DistillModule(llama, teacher="run")


@pytest.mark.slow
def test_a_teacher_whose_logits_cannot_be_made_in_chunks_is_refused(teacher, rows, monkeypatch):
    own_forward = LlamaForCausalLM.forward

    @wraps(own_forward)
    def forward(self, *args, **kwargs):
        output = own_forward(self, *args, **kwargs)
        output.logits = output.logits.flip(-1)
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", forward)

    with pytest.raises(UserError, match=f"those of {teacher} are not a plain projection"):
        fit(DistillModule(tiny.saved("student", "gpt2"), teacher=teacher), in_order())


@pytest.fixture
def large():
    """The config of a teacher in the folder `large`. Gives its gigabytes in bf16."""
    with torch.device("meta"):
        model = tiny.model(hidden_size=2048, intermediate_size=8192, num_hidden_layers=4)
    model.config.save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")
    return 2 * model.num_parameters() / 1e9


ON_A_GPU = "--trainer.accelerator auto --gpu H100"


@pytest.mark.slow
def test_the_forecast_counts_the_teacher_s_weights_and_time(llama, large, rows, check):
    found = check(f"{line(llama, 'large')} {ON_A_GPU} --data.micro_batch_tokens 1000")

    assert found["memory_parts_gb"]["weights"] == pytest.approx(large, rel=0.01)
    seconds_to_read_it = large * 1e9 / 3.35e12
    assert seconds_to_read_it < found["seconds_per_step"] < 10 * seconds_to_read_it


@pytest.mark.exhaustive
def test_a_teacher_that_leaves_little_room_gets_smaller_micro_batches_or_is_quantised_or_sharded(
    llama, large, rows, check
):
    def forecast(teacher, extra):
        return check(f"{line(llama, teacher, extra)} {ON_A_GPU}")

    small, whole = (forecast(teacher, "--device-memory 2GB") for teacher in (llama, "large"))
    cramped = forecast("large", f"--device-memory {1 + 0.9 * large}GB")
    quantised = forecast("large", "--model.teacher_quantize int4")
    sharded = forecast("large", "--trainer.strategy fsdp --trainer.devices 8")

    assert whole["micro_batch_tokens"] < small["micro_batch_tokens"]
    assert "--model.teacher_quantize int8" in " ".join(cramped["fits_with"])
    assert quantised["memory_parts_gb"]["weights"] == pytest.approx(large / 4, rel=0.02)
    two_of_four_layers = large / 2
    assert sharded["memory_parts_gb"]["weights"] == pytest.approx(large / 8 + two_of_four_layers, rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_bf16_on_cuda_stays_near_fp32_on_the_cpu(quantize, llama, teacher, rows):
    settings = {"teacher": teacher, "teacher_quantize": quantize, **EVERYTHING, **SGD}
    on_cpu = fit(DistillModule(llama, **settings), in_order())
    module = DistillModule(llama, **settings)

    on_cuda = fit(module, in_order(), accelerator="cuda", devices=1, precision="bf16-mixed")

    assert module.policy_forward.kernel == "varlen"
    assert on_cuda["train/loss"] == pytest.approx(on_cpu["train/loss"], rel=0.02)
    assert on_cuda["train/divergence"] == pytest.approx(on_cpu["train/divergence"], rel=0.05)
    assert on_cuda["train/grad_norm"] == pytest.approx(on_cpu["train/grad_norm"], rel=0.1)
