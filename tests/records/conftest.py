import pytest

from fl_experiments.records.report import ownership, writing


@pytest.fixture
def without_pdfs(monkeypatch):
    """For tests that look at no PDF file, since drawing them takes nine tenths of a report's time."""
    monkeypatch.setattr(writing, "pdf_bytes", lambda figure: f"{ownership.SIGNATURE} as {figure.file}.pdf".encode())
