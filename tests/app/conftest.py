import pytest


@pytest.fixture(scope="module", autouse=True)
def no_module_draws(without_drawing):
    """No test in this folder looks at a figure or the page."""
