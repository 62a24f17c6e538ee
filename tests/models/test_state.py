"""What a module holds beside its tensors must show when it changes, and be put back after a trial."""

from collections import deque

import pytest
import torch
from torch import nn

from fl_experiments import InputError
from fl_experiments.models.state import left_unchanged
from tests.helpers import ALL_TRAIN, clients_of, trainer


class WithHistory(nn.Linear):
    """Keeps the mean of each batch, in a collection that starts empty."""

    def __init__(self, history):
        super().__init__(4, 3)
        self.history = history

    def forward(self, x):
        self.history.append(x.detach().mean())
        return super().forward(x)


@pytest.mark.parametrize("collection", [list, deque])
def test_the_first_entry_of_an_empty_collection_is_noticed_and_undone(collection):
    model = WithHistory(collection())
    with left_unchanged(model) as state:
        assert state.changed() is None
        model(torch.ones(2, 4))
        assert state.changed() == "history"
    assert not model.history


def test_a_model_that_fills_an_empty_list_is_not_stacked():
    with pytest.raises(InputError, match="changes 'history'"):
        trainer(f"{ALL_TRAIN} engine=stacked", WithHistory([]), clients_of([6, 6]))
