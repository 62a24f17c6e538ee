import pytest


@pytest.fixture
def each_model_proven_once():
    """The tests of the engines prove every model anew."""
