import pytest
import torch
from flwr.supercore.task_identity import TaskIdentity


@pytest.fixture(scope="module", autouse=True)
def _server_process():
    """Flower's messages need an identity, and tiny tensors are quickest on one thread."""
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
