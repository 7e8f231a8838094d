from pathlib import Path

import pytest
from jsonargparse import ArgumentParser

from lit_llm import UserError
from lit_llm.callbacks.profiler import ProfileOptions
from lit_llm.tracking.options import TrackingOptions


def test_the_groups_parse_from_yaml_and_dotted_options_and_have_help():
    parser = ArgumentParser()
    parser.add_argument("--config", action="config")
    parser.add_class_arguments(TrackingOptions, "tracking")
    parser.add_class_arguments(ProfileOptions, "profile")
    Path("run.yaml").write_text("tracking: {trackio: true, trackio_space: me/board}\nprofile: {steps: [5, 6]}")

    given = "--config run.yaml --tracking.wandb true --tracking.config false --tracking.name 7 --profile.ranks 1"
    made = parser.instantiate(parser.parse_args(given.split()))

    assert made.tracking == TrackingOptions(trackio=True, trackio_space="me/board", wandb=True, config=False, name="7")
    assert made.profile == ProfileOptions(steps=[5, 6], ranks=1)
    assert "Log to SwanLab" in parser.format_help() and "Neighbours" in parser.format_help()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"project": "me/trials"}, "tracking.project takes"),
        ({"project": " "}, "tracking.project takes"),
        ({"project": "my trials", "swanlab": True}, "SwanLab takes only"),
        ({"name": ""}, "tracking.name is empty"),
        ({"timeout": 0}, "tracking.timeout must be above 0"),
        ({"upload_timeout": float("inf")}, "tracking.upload_timeout must be"),
        ({"wandb": True, "metrics": False, "config": False}, "would get nothing"),
        ({"trackio_space": "me/board"}, "tracking.trackio_space is set, but tracking.trackio is false"),
        ({"trackio": True, "trackio_space": "me/board", "trackio_url": "http://host"}, "not both"),
        ({"trackio": True, "trackio_space": "https://host/me/board"}, "must be owner/name"),
        ({"trackio": True, "trackio_url": "host?write_token=abc"}, r'unlike "host\?write_token=\*\*\*"'),
        ({"trackio": True, "trackio_url": "http://host"}, "set TRACKIO_WRITE_TOKEN"),
        ({"folder": __file__}, "is a file"),
    ],
)
def test_bad_options_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        TrackingOptions(**settings).check()


def test_a_setting_wins_over_a_variable_and_each_tracker_has_its_own(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "my tickets")

    assert TrackingOptions(project="given").for_tracker("wandb").project == "given"
    assert TrackingOptions(swanlab=True).for_tracker("wandb").project == "my tickets"
    assert TrackingOptions(swanlab=True).for_tracker("swanlab").project == "lit-llm"
