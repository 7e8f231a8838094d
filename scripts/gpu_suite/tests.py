"""Runs the tests marked `gpu`, saving each result as it comes: `python -m gpu_suite.tests ANSWER [KEYWORDS]`.

Only the files that have such tests are collected, so that the other files' packages need not be installed.
"""

import re
import sys
from pathlib import Path

import pytest
from benchmarks.jobs import CORES, ROOT, write_json

WORKERS = max(1, min(4, CORES // 2))  # they share the GPU, and spend most of their time compiling kernels


class Recorder:
    """A pytest plugin. pytest's own reports come at the end, which a time limit may never let it reach."""

    def __init__(self, answer: Path) -> None:
        self.answer = answer
        self.outcomes: dict[str, str] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._keep(report)

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self.outcomes = dict.fromkeys(ids, "not run") | self.outcomes
        write_json(self.answer, self.outcomes)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._keep(report)

    def _keep(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        missing = re.search(r"^E +ModuleNotFoundError: (No module named .*)", report.longreprtext, re.MULTILINE)
        if report.skipped and isinstance(report.longrepr, tuple):
            outcome = f"skipped: {report.longrepr[-1].removeprefix('Skipped: ')}"
        elif report.failed and missing:
            outcome = f"failed: {missing[1]}"
        else:
            outcome = report.outcome
        self.outcomes[report.nodeid] = outcome
        write_json(self.answer, self.outcomes)
        if report.failed:
            print(f"\n{report.longreprtext}\n{report.capstdout}\n{report.capstderr}")


def main(answer: str, keywords: str = "") -> int:
    files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text("utf-8")]
    options = [f"--numprocesses={WORKERS}", "--continue-on-collection-errors", "--tb=short", "--verbose"]
    return pytest.main([*options, "-m", "gpu", "-k", keywords, *files], plugins=[Recorder(Path(answer))])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
