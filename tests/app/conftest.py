import pytest

from fl_experiments.records.report import ownership, writing


@pytest.fixture(autouse=True)
def without_drawing(monkeypatch):
    """Drawing a sweep's figures and its page takes longer than its jobs do here. tests/records checks both."""
    monkeypatch.setattr(writing, "plan_figures", lambda table: [])
    monkeypatch.setattr(writing, "page_text", lambda *_: ownership.MARKS["report.html"])
