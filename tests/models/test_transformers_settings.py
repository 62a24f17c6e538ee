import pytest
from transformers import logging

from fl_experiments import InputError, Spec
from tests.built_in import CausalLm


def test_loading_a_model_leaves_transformers_verbosity_and_bars_as_they_were(tmp_path):
    logging.set_verbosity_warning()
    logging.enable_progress_bar()
    with pytest.raises(InputError, match="does not load"):
        CausalLm(Spec("tokens", (), 5, vocabulary=5), str(tmp_path))
    assert logging.get_verbosity() == logging.WARNING and logging.is_progress_bar_enabled()
