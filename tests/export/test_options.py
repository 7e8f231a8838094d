import pytest

from lit_llm import UserError, extras
from lit_llm.export.options import ExportOptions


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "bf16"}, "one of float32, bfloat16, float16, base, not bf16"),
        ({"quantize": "int2"}, "one of int8, int4"),
        ({"checkpoint": None}, "one of last, best"),
        ({"model": False, "quantize": "int8"}, "export.model is false"),
        ({"hub_repo": "tiny"}, "owner/name"),
        ({"hub_repo": "me/a..b"}, "owner/name"),
        ({"hub_repo": "me/tiny", "metrics_repo": "a/b/c"}, "metrics_repo is written as owner/name"),
        ({"metrics_repo": "me/runs"}, "needs hub_repo"),
        ({"public": True}, "needs hub_repo"),
        ({"license": "Apache 2"}, "such as mit"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(settings, message):
    with pytest.raises(UserError, match=message):
        ExportOptions(**settings)


def test_a_missing_extra_is_told_at_once(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda package: None)

    with pytest.raises(UserError, match=r"int4 needs bitsandbytes.*\[quantize\]"):
        ExportOptions(quantize="int4")
