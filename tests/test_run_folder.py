from pathlib import Path

import pytest
from filelock import FileLock, Timeout

from lit_llm import UserError
from lit_llm.run_folder import RunFolder


def test_a_folder_is_given_up_where_a_held_file_cannot_be_deleted_as_on_windows(monkeypatch):
    real_unlink = Path.unlink

    def unlink(path, **options):
        try:
            with FileLock(path, blocking=False):
                real_unlink(path, **options)
        except Timeout:
            raise PermissionError("the file is in use") from None

    monkeypatch.setattr(Path, "unlink", unlink)

    with RunFolder(Path("run")).claimed():
        assert Path("run").exists()

    assert not Path("run").exists()


def test_check_can_tell_that_a_folder_is_in_use():
    folder = RunFolder(Path("run"))

    with folder.claimed(), pytest.raises(UserError, match="in use by another run"):
        folder.require_unclaimed()
