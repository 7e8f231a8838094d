import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lit_llm.secrets import scrub_config, scrub_text

TOKEN = "hf_" + "Abc123" * 6


def test_a_config_loses_its_credentials_and_is_itself_unchanged():
    logger = {"api_key": "k", "apiKey": "k", "token": "t", "password": 1234, "hub_token": "t", "project": "trials"}
    config = {
        "data": {"sources": [{"path": "owner/rows", "token": "t"}, "chats.jsonl"]},
        "trainer": {"logger": [{"init_args": logger, "dict_kwargs": {"headers": {"Authorization": "Basic abc"}}}]},
        "ray": {"env": {"HF_TOKEN": "t", "AWS_SECRET_ACCESS_KEY": "k", "NOTE": f"use {TOKEN}"}},
    }
    before = copy.deepcopy(config)

    assert scrub_config(config) == {
        "data": {"sources": [{"path": "owner/rows"}, "chats.jsonl"]},
        "trainer": {"logger": [{"init_args": {"project": "trials"}, "dict_kwargs": {"headers": {}}}]},
        "ray": {"env": {"NOTE": "use ***"}},
    }
    assert config == before


def test_what_only_looks_like_a_credential_stays_in_a_config():
    config = {
        "special_tokens": {"pad_token": "<pad>", "eos_token": "</s>", "image_token": "<image>"},
        "added_tokens": ["<video>"],
        "global_batch_tokens": 4096,
        "tokenizer": "owner/model",
        "config_overrides": {"num_experts_per_token": 2, "pad_token_id": 0},
        "sources": [{"path": "hf://datasets/a/b@main", "token": True, "exclude_if": {"secret": "yes"}}],
        "chat_template": "{% set token='x' %}{{ eos_token }} see https://host/a?b=1&&c#d or https://host/b?",
        "places": ["ssh://git@host/repo", "abfs://box@account/rows", "hf_hub_download"],
    }

    assert scrub_config(config) == config


@pytest.mark.parametrize(
    ("url", "in_config", "in_text"),
    [
        ("https://me:p@ss@host:80/a", "https://host:80/a", "https://***@host:80/a"),
        ("https://abc123@host/a", "https://host/a", "https://***@host/a"),
        ("postgresql+psycopg2://me:pw@host/db", "postgresql+psycopg2://host/db", "postgresql+psycopg2://***@host/db"),
        ("http://host?write_token=abc", "http://host", "http://host?write_token=***"),
        ("s3://b/a?v=2&X-Amz-Signature=abc&w=3", "s3://b/a?v=2&w=3", "s3://b/a?v=2&X-Amz-Signature=***&w=3"),
    ],
)
def test_urls_lose_their_credentials(url, in_config, in_text):
    assert scrub_config({"uri": url}) == {"uri": in_config}
    assert scrub_text(f"cannot reach '{url}' now") == f"cannot reach '{in_text}' now"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"Invalid user token {TOKEN}.", "Invalid user token ***."),
        ("got {'path': 'a', 'token': 'a b', 'split': 'x'}", "got {'path': 'a', 'token': ***, 'split': 'x'}"),
        ("[{path: a, token: abc}]", "[{path: a, token: ***}]"),
        ("--trainer.logger.api_key abc --data.token=abc -c x", "--trainer.logger.api_key *** --data.token=*** -c x"),
        ("Authorization: Bearer abcdefgh.123", "Authorization: ***"),
        ("pad_token: <pad>, max_tokens=5, the token is new; hf_hub_download", None),
    ],
)
def test_text_loses_what_looks_like_a_credential(text, expected):
    assert scrub_text(text) == (expected or text)


@pytest.mark.parametrize("name", ["HF_TOKEN", "WANDB_API_KEY", "SWANLAB_API_KEY", "TRACKIO_WRITE_TOKEN"])
def test_the_environments_credentials_are_known_by_value_unless_too_short(name):
    os.environ[name] = "open-sesame\n"
    assert scrub_text("refused open-sesame") == scrub_config("refused open-sesame") == "refused ***"
    os.environ[name] = "e"
    assert scrub_text("refused") == "refused"


def test_a_configs_credentials_are_known_by_value():
    assert scrub_text("refused open-sesame", {"sources": [{"token": "open-sesame"}]}) == "refused ***"


def test_it_imports_only_the_standard_library():
    code = "import sys; old = set(sys.modules); import lit_llm.secrets; print(*sys.modules.keys() - old)"
    names = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1], text=True).split()

    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"lit_llm"}
