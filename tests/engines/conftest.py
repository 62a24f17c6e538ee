import pytest
import torch


@pytest.fixture(autouse=True)
def same_initial_weights():
    """Many of these tests make a module, which would otherwise get its weights from wherever the last test left off."""
    torch.manual_seed(0)
