"""report.html in Chromium, with the network switched off."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.routing import TICKETS, write_csv
from tests.running import command

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
HTML = "</script><img src=x onerror=\"document.title='ran'\"><b>&amp;</b><!--"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def report(browser):
    """Evaluates, and opens the report. It must ask for no other file, and raise no error."""
    page = browser.new_context(offline=True).new_page()
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))

    def opened(arguments):
        assert command(f"evaluate {arguments} --output out") == 0
        page.goto(Path("out/report.html").absolute().as_uri())
        return page

    yield opened
    page.context.close()
    assert problems == []


def column(page, number):
    return page.locator(f"#answers td:nth-child({number}) div").all_text_contents()


def test_the_verdict_comes_first_and_the_filters_find_the_rows_that_changed(routed, report):
    wrongly_labelled = [ticket | {"Team": "lab"} for ticket in TICKETS[:2]]

    page = report(f"{routed} --data {write_csv('rows.csv', wrongly_labelled + TICKETS[2:22])} --max_new_tokens 6")

    tops = [page.locator(f"#{name}").bounding_box()["y"] for name in ("verdict", "metrics", "curves", "answers")]
    assert tops == sorted(tops)
    assert "is better than the base model" in page.inner_text("#verdict")
    assert page.locator("#curves img").evaluate("image => image.naturalWidth")
    page.get_by_role("button", name="Got better (20)").click()
    assert column(page, 4) == column(page, 2) == [ticket["Team"] for ticket in TICKETS[2:22]]
    page.get_by_role("button", name="Unchanged (2)").click()
    assert column(page, 1) == ["no 0: paid", "no 1: sent"]
    page.fill("#search", "SENT")
    assert column(page, 1) == ["no 1: sent"]


def is_long(prediction, reference):
    return len(prediction) > 3


def test_rows_that_got_worse_and_html_that_stays_text(routed, report):
    rows = [ticket | {"Subject": HTML, "Team": HTML[:40] + ticket["Team"]} for ticket in TICKETS[:6]]
    shutil.copytree(routed, "<i>run")

    page = report(
        f"'<i>run' --data {write_csv('<u>.csv', rows + TICKETS[:6] * 2)} --metric {__name__}.is_long --max_new_tokens 6"
    )

    assert column(page, 1)[0] == f"{HTML}: paid"
    assert HTML[:40] in page.inner_text("#confusion")
    assert page.title() == "Evaluation of <i>run"
    assert page.locator("b, i, u, img:not(#curves img)").count() == 0
    page.get_by_role("button", name="Got worse").click()
    assert set(column(page, 4)) >= {"van", "lab"}
    assert all(len(base) > 3 >= len(run) for base, run in zip(column(page, 3), column(page, 4), strict=True))


@pytest.mark.exhaustive
def test_5000_rows_are_shown_a_page_at_a_time(routed, report):
    rows = [TICKETS[number % 3] | {"Subject": f"n{number}"} for number in range(5000)]

    page = report(f"{routed} --data {write_csv('rows.csv', rows)} --max_new_tokens 5 --batch_size 256")

    page.click("#next")
    assert page.inner_text("#shown") == "51 to 100 of 5000"
    assert column(page, 1) == [f"{row['Subject']}: {row['Message']}" for row in rows[50:100]]
