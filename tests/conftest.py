import pytest
import torch

from multientry.lowering.ir.observers import observing
from multientry.lowering.ir.verifier import verify_graph


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _verified_graphs():
    """Every export that a test or a fixture makes is checked after each stage."""
    with observing(verify_graph):
        yield
