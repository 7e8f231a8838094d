from pathlib import Path

import pytest

from tests.test_docs import MODEL, ROOT, blocks


@pytest.mark.slow
def test_the_manual_s_example_records_a_run_and_contacts_nothing(llama, server):
    (example,) = blocks(ROOT / "docs/tracking.md", "python")

    exec(example.replace(MODEL, llama), {})

    assert list(Path("runs/demo/tracking").rglob("*.wandb")) and Path("runs/demo/model/config.json").exists()
    assert server.asked == []
