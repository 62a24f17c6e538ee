import pytest
from transformers import logging

from fl_experiments import InputError, Spec
from tests.built_in import CausalLm


@pytest.fixture
def chatty():
    """transformers with more than its usual messages, and with progress bars."""
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_info()
    logging.enable_progress_bar()
    yield
    logging.set_verbosity(verbosity)
    if not had_bars:
        logging.disable_progress_bar()


def test_loading_a_model_leaves_transformers_verbosity_and_bars_as_they_were(chatty, tmp_path):
    with pytest.raises(InputError, match="does not load"):
        CausalLm(Spec("tokens", (), 5, vocabulary=5), str(tmp_path))
    assert logging.get_verbosity() == logging.INFO
    assert logging.is_progress_bar_enabled()
