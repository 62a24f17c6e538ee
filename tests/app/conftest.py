import pytest

from fl_experiments.records.report import ownership, writing


@pytest.fixture(scope="module", autouse=True)
def without_drawing():
    """Drawing a sweep's figures and its page takes longer than its jobs do here. tests/records checks both."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "plan_figures", lambda table: [])
        patch.setattr(writing, "page_text", lambda *_: ownership.MARKS["report.html"])
        yield
