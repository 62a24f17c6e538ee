import pytest


@pytest.fixture(autouse=True)
def every_model_is_proven(real_proof):
    """The tests of the engines prove every model."""
