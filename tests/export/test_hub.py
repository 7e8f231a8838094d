import csv
import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from lit_llm import Full, LoRA, UserError
from lit_llm.cli.export import push
from lit_llm.export.exporting import check_ahead, export_model
from lit_llm.export.hub import publish
from lit_llm.export.options import ExportOptions
from tests.export.mock_hub import TOKEN, Repo, serving

MODEL = "models/me/tiny"
METRICS = "datasets/me/runs"
BOTH = ExportOptions(hub_repo="me/tiny", metrics_repo="me/runs")


@pytest.fixture(autouse=True)
def hub(own_folder_and_environment):
    with serving() as mock:
        yield mock


@pytest.fixture(scope="module")
def exported(full, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    export_model(full.policy, folder, ExportOptions(compare=False), full.history)
    return folder


@pytest.fixture
def files(exported):
    shutil.copytree(exported, "my model")
    return contents(exported)


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def test_an_upload_is_private_and_has_every_file_and_no_token(hub, files, capsys):
    address = publish("my model", ExportOptions(hub_repo="me/tiny"))

    assert hub.repos == {MODEL: Repo(private=True, files=files)}
    assert address == f"{hub.address}/me/tiny"
    assert TOKEN not in "".join(capsys.readouterr()) + repr(files)


def test_metrics_go_to_a_private_data_set_beside_those_of_other_models(hub, files, full):
    hub.repos[METRICS] = Repo(private=True, files={"data/me--other.csv": b"kept"})

    publish("my model", BOTH)

    uploaded = hub.repos[METRICS].files
    rows = list(csv.DictReader(uploaded["data/me--tiny.csv"].decode().splitlines()))
    losses = {int(row["step"]): float(row["value"]) for row in rows if row["metric"] == "train/loss"}
    assert losses == full.logged["train/loss"]
    assert {row["model"] for row in rows} == {"me/tiny"}
    assert uploaded["data/me--other.csv"] == b"kept"


@pytest.mark.parametrize("public", [False, True])
def test_both_new_repositories_are_public_only_on_request(public, hub, files):
    push(["my model", "me/tiny", "--metrics_repo", "me/runs", *["--public"] * public])

    assert {name: repo.private for name, repo in hub.repos.items()} == {MODEL: not public, METRICS: not public}


@pytest.mark.parametrize("name", [MODEL, METRICS])
def test_a_private_upload_never_lands_in_a_public_repository(name, hub, files):
    hub.repos[name] = Repo(private=False)

    with pytest.raises(UserError, match="exists and is public"):
        publish("my model", BOTH)

    assert hub.repos == {name: Repo(private=False)}


def test_a_private_repository_is_never_made_public(hub, files, capsys):
    hub.repos[MODEL] = Repo(private=True)

    publish("my model", ExportOptions(hub_repo="me/tiny", public=True))

    assert hub.repos[MODEL] == Repo(private=True, files=files)
    assert "stays private" in capsys.readouterr().err


def test_an_upload_replaces_earlier_weights_and_keeps_other_files(hub, files):
    stale = ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "adapter_config.json"]
    hub.repos[MODEL] = Repo(private=True, files=dict.fromkeys([*stale, "LICENSE"], b"old"))

    publish("my model", ExportOptions(hub_repo="me/tiny"))

    assert hub.repos[MODEL].files == files | {"LICENSE": b"old"}


@pytest.mark.parametrize("failing", [MODEL, METRICS])
def test_a_failed_upload_loses_nothing_and_gives_a_command_that_completes_it(failing, hub, files):
    hub.full.add(failing)
    with pytest.raises(UserError, match=r"failed: Storage limit reached for \*\*\*") as failure:
        publish("my model", BOTH)
    assert contents("my model") == files

    hub.full.clear()
    program, command, *arguments = shlex.split(str(failure.value).splitlines()[-1])
    push(arguments)

    assert (program, command) == ("lit-llm", "push")
    assert hub.repos[MODEL].files == files
    assert list(hub.repos[METRICS].files) == ["data/me--tiny.csv"]


def test_missing_metrics_are_told_and_the_model_is_still_uploaded(hub, files, capsys):
    Path("my model/metrics.csv").unlink()

    publish("my model", BOTH)

    assert list(hub.repos) == [MODEL]
    assert "nothing went to me/runs" in capsys.readouterr().err


def test_only_an_export_is_pushed_and_a_run_folder_means_its_model(hub, files):
    with pytest.raises(UserError, match="holds no exported model"):
        push([".", "me/tiny"])
    assert not hub.repos

    Path("my model").rename("model")
    push([".", "me/tiny"])

    assert hub.repos[MODEL].files == files


def test_what_would_stop_the_upload_is_found_ahead_and_nothing_is_created(hub, monkeypatch):
    def refusal(options=BOTH):
        with pytest.raises(UserError) as failure:
            check_ahead(options, Full())
        return str(failure.value)

    check_ahead(BOTH, Full())
    check_ahead(ExportOptions(model=False, hub_repo="me/tiny"), LoRA())
    assert "nothing to upload" in refusal(ExportOptions(model=False, hub_repo="me/tiny"))
    hub.role = "read"
    assert "can only read" in refusal()
    monkeypatch.setenv("HF_TOKEN", "expired")
    assert "refuses the token" in refusal()
    monkeypatch.delenv("HF_TOKEN")
    assert "set HF_TOKEN" in refusal()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in refusal()
    assert not hub.repos


@pytest.mark.parametrize(
    ("repo", "permissions", "problem"),
    [
        ("team/tiny", None, None),
        ("club/tiny", None, "cannot write to club/tiny; name a repository of me or Team"),
        ("another/tiny", None, "cannot write to another/tiny"),
        ("me/tiny", ["repo.content.read", "repo.write"], None),
        ("me/tiny", ["repo.content.read"], "has no permission to write to me/tiny"),
    ],
)
def test_a_token_that_cannot_write_there_is_found_at_the_start(repo, permissions, problem, hub, llama, rows, check):
    if permissions:
        hub.role = "fineGrained"
        hub.scopes = {
            "fineGrained": {"scoped": [{"entity": {"type": "user", "name": "me"}, "permissions": permissions}]}
        }

    found = check(f"--model.pretrained {llama} --data.sources chats.jsonl --export.hub_repo {repo}")

    assert problem in found["problems"][0] if problem else found["ok"]
    assert hub.repos == {}


def test_a_licence_that_the_hub_does_not_know_is_refused_for_an_upload_and_else_a_warning(capsys):
    with pytest.raises(UserError, match=r"did you mean apache-2\.0"):
        ExportOptions(license="apache2", hub_repo="me/tiny")

    assert ExportOptions(license="apache2").license == "apache2"
    assert "not one of the hub's identifiers" in capsys.readouterr().err
