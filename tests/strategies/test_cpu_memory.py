"""What ranks hold in CPU memory and send each other, to load, save and export."""

import os
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import lit_llm
from lit_llm import LoRA, SFTData, SFTModule
from lit_llm.checkpoint import io as checkpoint
from tests import tiny
from tests.counting import Allocated, Received
from tests.ranks import on_ranks
from tests.running import command, rarely, trainer, weights
from tests.strategies.runs import alone, line, overlay

pytestmark = pytest.mark.usefixtures("rows")

STRATEGIES = {
    "fsdp": partial(lit_llm.FSDP),
    "hybrid": partial(lit_llm.FSDP, shard_size=2),
    "tensor": partial(lit_llm.ModelParallel, tensor=2),
    "pipeline": partial(lit_llm.ModelParallel, pipeline=2),
    "zero2": partial(lit_llm.ZeRO, 2),
    "zero3": partial(lit_llm.ZeRO, 3),
}
# Many layers, so that the model is far larger than any one tensor, and than the activations of a short row.
DEEP = {"num_hidden_layers": 12, "hidden_size": 128, "intermediate_size": 512}
DEEP_EXPERTS = DEEP | {"moe_intermediate_size": 128}


def fitted(strategy, folder, **settings):
    module = SFTModule(folder, **settings)
    stock = trainer(devices=int(os.environ["WORLD_SIZE"]), strategy=strategy, max_steps=1)
    stock.fit(module, datamodule=SFTData("chats.jsonl", global_batch_size=2))
    return module, stock


def saved_in_bf16(folder, family, **settings):
    """Gives the bytes of its weights in fp32."""
    model = tiny.model(family, **settings).bfloat16()
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return 4 * model.num_parameters()


def saves_and_has_its_timeout(name, folder):
    module, stock = fitted(STRATEGIES[name](timeout_minutes=77), folder)

    with Received() as received:
        stock.save_checkpoint("saved.ckpt")

    stock.strategy.barrier()
    part = torch.load(f"saved.ckpt/part-{stock.global_rank:05}.pt")
    states = part["optimizer_states"][0]["state"]
    written = [*part["state_dict"].values(), *(one for state in states.values() for one in state.values() if one.ndim)]
    assert received.bytes == sum({one.data_ptr(): one.nbytes for one in written}.values())

    saved = checkpoint.read("saved.ckpt")
    for number, weight_name in enumerate(name for group in module.policy.groups for name in group):
        # The oracle is the all-gather of torch or DeepSpeed.
        assert saved["state_dict"][f"model.{weight_name}"].equal(stock.strategy.gather(weight_name))
        moment = saved["optimizer_states"][0]["state"][number]["exp_avg"]
        assert moment.equal(stock.strategy.gather(weight_name, "exp_avg"))

    backends = [group._get_backend(torch.device("cpu")) for group in dist.distributed_c10d._world.pg_map]
    assert {backend.options._timeout for backend in backends} == {timedelta(minutes=77)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks"),
    [rarely("fsdp", 3), ("hybrid", 4), ("tensor", 4), ("pipeline", 2), ("zero2", 2), ("zero3", 3)],
)
def test_a_rank_receives_only_what_it_writes_and_every_group_has_the_timeout(name, ranks):
    folder = tiny.saved("model", "qwen3_moe", vocab_size=265)  # rows that no number of ranks divides

    on_ranks(ranks, partial(saves_and_has_its_timeout, name, folder))


def exports_in_little_memory(folder, tuning, most):
    module, _ = fitted(lit_llm.FSDP(), folder, tuning=tuning)
    module.history.state.rows = [[1, 2, 3]]

    with Allocated() as allocated:
        module.export("exported", dtype="bfloat16")

    assert allocated.peak < most


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes", "tuning"),
    [("qwen3_moe", DEEP_EXPERTS, None), ("llama", DEEP, LoRA()), rarely("qwen3_moe", DEEP_EXPERTS, LoRA())],
    ids=["experts", "lora", "lora on experts"],
)
def test_a_sharded_model_is_exported_and_checked_a_few_tensors_at_a_time(family, sizes, tuning):
    size = saved_in_bf16("model", family, **sizes)

    printed = on_ranks(2, partial(exports_in_little_memory, "model", tuning, size / 4))

    assert "Reloaded and compared with the trained model" in printed
    assert load_file("exported/model.safetensors").keys() == load_file("model/model.safetensors").keys()
    assert not [path for path in Path("cache/spill").iterdir() if path.is_dir()]


@pytest.mark.slow
@pytest.mark.parametrize("more", ["--model.random_init true", "--model.added_tokens [red,sky,is,not,why]"])
def test_so_is_its_checkpoint(more, capsys):
    size = saved_in_bf16("model", "llama", **DEEP)
    tiny.write("chats.jsonl", [{"messages": [{"role": role, "content": "a"} for role in ("user", "assistant")]}] * 3)
    on_ranks(2, f"{line('model')} {more} {overlay('fsdp')} --trainer.default_root_dir run")

    with Allocated() as allocated:
        assert command("export run again/model") == 0

    assert allocated.peak < size / 4
    assert "Reloaded and compared with the trained model" in capsys.readouterr().out
    trained = SFTModule.load_from_checkpoint("run/checkpoints/last.ckpt").model
    for exported in (weights("run"), weights("again")):
        torch.testing.assert_close(exported, dict(trained.named_parameters()), rtol=0, atol=0)


def mapped_files(model):
    """The inodes of the files that the stacked experts are mapped from, with 0 for anonymous memory."""
    regions = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
    inodes = {range(*(int(end, 16) for end in region[0].split("-"))): int(region[4]) for region in regions}
    experts = [weight for name, weight in model.named_parameters() if ".experts." in name and "lora" not in name]
    return [next(inode for span, inode in inodes.items() if weight.data_ptr() in span) for weight in experts]


def loads_in_little_memory(folder, settings, most):
    allocated = Allocated()

    class Loading(lit_llm.FSDP):
        def shard(self, trainer):
            files = mapped_files(self.policy.model)
            assert files and 0 not in files
            assert files == self.broadcast(files)
            super().shard(trainer)

    class Counted(SFTModule):
        def _build(self, prepared):
            with allocated:
                super()._build(prepared)

    trainer(devices=2, strategy=Loading(), max_steps=1).fit(
        Counted(folder, **settings), datamodule=SFTData("chats.jsonl")
    )
    assert allocated.peak < most


@pytest.mark.slow
@pytest.mark.parametrize("tuning", [None, rarely(LoRA(r=1))], ids=["full", "lora on a base that is cast"])
def test_ranks_share_one_mapped_copy_of_the_stacked_experts(tuning):
    size = saved_in_bf16("model", "qwen3_moe", **DEEP_EXPERTS)

    on_ranks(2, partial(loads_in_little_memory, "model", {"tuning": tuning}, size / 6))


@pytest.mark.slow
def test_a_sharded_run_on_an_earlier_adapter_exports_what_one_process_does():
    folder = tiny.saved("model", "qwen3_moe")
    first = alone(f"{line(folder, tuning='lora')} --trainer.max_steps 2", "first")
    arguments = f"{line(folder, tuning='lora')} --model.adapters [{first}/adapter] --trainer.max_steps 2"

    on_ranks(2, f"{arguments} {overlay('fsdp')} --trainer.default_root_dir run")

    torch.testing.assert_close(weights("run"), weights(alone(arguments)), rtol=0, atol=2e-5)
