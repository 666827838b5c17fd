"""`record` privacy beside a plain Opacus loop, on one core: `python benchmarks/record.py`.

Both take the same number of Poisson-sampled steps over Fashion-MNIST. Ours is a whole round of
`flower-simulation` with one client: cryptographic noise, ledger and checkpoint included. Opacus
runs with its default hooks, and with ghost clipping.
"""

import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

from fl_app import Client
from fl_app.config import load_config
from fl_app.tasks.catalogue import build_model, build_task
from simulation import simulate

ROUNDS = 4
TANH_CNN = f"{Path(__file__).parent / 'dp_sgd' / 'tanh_cnn.py'}:tanh_cnn"
WORKLOADS = [  # Model, batch size, examples.
    ("mlp", 10, 600),
    ("mlp", 256, 6000),
    ("cnn", 64, 3000),
    (TANH_CNN, 2048, 4096),
]


def settings(model, batch, examples):
    return {
        "num-supernodes": 1,
        "num-server-rounds": ROUNDS + 1,
        "evaluate-every": ROUNDS + 1,
        "task.name": "fashion-mnist",
        "task.model": model,
        "task.partition": "iid",
        "task.examples-per-client": examples,
        "train.batch-size": batch,
        "train.device": "cpu",
        "privacy.mode": "record",
        "privacy.noise-multiplier": 1,
    }


def compare(workload):
    """Seconds an epoch: ours, and Opacus's in each mode. They take turns, a round at a time."""
    epochs = [opacus(workload, mode) for mode in ("hooks", "ghost")]
    turns, started = [], time.perf_counter()

    def on_round(record):
        nonlocal started
        if record.round <= ROUNDS:  # The last round also evaluates.
            turns.append([time.perf_counter() - started, *(epoch() for epoch in epochs)])
        started = time.perf_counter()

    with tempfile.TemporaryDirectory() as out:
        simulate(settings(*workload), out=out, backend="inline", report=False, on_round=on_round)
    return [statistics.median(seconds) for seconds in zip(*turns[1:], strict=True)]


def opacus(workload, mode):
    """A function that trains for an epoch, and returns its seconds."""
    task = build_task(load_config(settings(*workload)))
    part, model = task.client_data(Client("all", 0, 1)).train, build_model(task)
    loader = DataLoader(TensorDataset(*part.dataset[part.indices]), batch_size=workload[1])
    loss = torch.nn.CrossEntropyLoss()
    model, optimizer, *wrapped_loss, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=loader,
        criterion=loss,
        noise_multiplier=1,
        max_grad_norm=1,
        grad_sample_mode=mode,
    )
    loss = wrapped_loss[0] if wrapped_loss else loss

    def epoch():
        started = time.perf_counter()
        for inputs, target in loader:
            optimizer.zero_grad()
            loss(model(inputs), target).backward()
            optimizer.step()
        return time.perf_counter() - started

    return epoch


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(
        "| Model | Batch | Examples | fl-app, s | Opacus, s | Ratio | Ghost clipping, s | Ratio |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for workload in WORKLOADS:
        mine, *peers = compare(workload)
        cells = [workload[0].rpartition(":")[2], *workload[1:], f"{mine:.3f}"]
        cells += [f"{seconds:.3f} | {seconds / mine:.1f}" for seconds in peers]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
