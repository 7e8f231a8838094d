import socket
from pathlib import Path

import pytest
import torch

from lit_llm.model.spilling import spill, spilling
from tests.counting import Allocated


def files():
    return [path for path in Path("cache/spill", socket.gethostname()).glob("*") if path.suffix != ".lock"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_spilled_tensor_keeps_its_values_takes_no_memory_and_leaves_no_file(dtype):
    with Allocated() as allocated, spilling():
        spilled = spill(torch.arange(12).to(dtype).view(3, 4).T)
        assert len(files()) == 1

    assert allocated.alive == 0
    assert spilled.equal(torch.arange(12).to(dtype).view(3, 4).T)
    assert not files()


def test_equal_tensors_share_a_file_and_a_change_to_one_stays_its_own():
    with spilling():
        first = spill(torch.ones(5))
        second = spill(torch.ones(5))
        first += 1

        assert len(files()) == 1
        assert second.tolist() == spill(torch.ones(5)).tolist() == [1] * 5


def test_nothing_is_written_outside_the_context_or_for_a_mapped_tensor():
    tensor = torch.ones(5)
    assert spill(tensor) is tensor

    torch.save(tensor, "saved.pt")
    mapped = torch.load("saved.pt", mmap=True)
    with spilling():
        assert spill(mapped) is mapped

    assert not Path("cache").exists()


def test_the_files_of_a_killed_run_are_deleted_and_not_trusted():
    with spilling():
        spill(torch.ones(5))
        (file,) = files()
    file.parent.mkdir()
    file.write_bytes(bytes(20))

    with spilling():
        assert spill(torch.ones(5)).tolist() == [1] * 5


def test_a_folder_that_cannot_be_written_leaves_tensors_in_memory_with_one_warning(capsys):
    Path("cache").write_text("a file")
    tensors = [torch.ones(5), torch.zeros(5)]

    with spilling():
        assert all(spill(tensor) is tensor for tensor in tensors)

    assert capsys.readouterr().err.count("weights stay in CPU memory") == 1
