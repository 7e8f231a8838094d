from typing import Union

from jsonargparse import ArgumentParser

from lit_llm.compat.jsonargparse import prefer_int


def test_one_stays_a_count_and_one_point_zero_a_share_whatever_the_union_s_order():
    parser = ArgumentParser()
    parser.add_argument("--limit", type=Union[float, int, None])  # noqa: UP007
    assert type(parser.parse_args(["--limit", "1"]).limit) is float

    prefer_int(parser)

    assert [repr(parser.parse_args(["--limit", given]).limit) for given in ("1", "1.0")] == ["1", "1.0"]
