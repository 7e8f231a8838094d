import json

import pytest

from tests.running import command


@pytest.fixture
def check(capsys):
    def run(arguments):
        capsys.readouterr()
        code = command(f"check {arguments} --json")
        found = json.loads(capsys.readouterr().out)
        assert code == (not found["ok"]) == bool(found["problems"])
        return found

    return run
