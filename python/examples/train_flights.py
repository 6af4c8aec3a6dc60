"""Learns a flight's delay on arrival, from batches that four DataLoader workers read and prepare on the GPU.

usage: train_flights.py FLIGHTS.parquet
"""

import sys
from collections.abc import Iterator

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from cuarrow import RecordBatch, col, compute, io

# Each is scaled to about 1.
FEATURES = {"dep_delay": 60.0, "distance": 1000.0, "air_time": 150.0, "hour": 24.0}
TARGET = {"arr_delay": 60.0}


class Flights(IterableDataset[RecordBatch]):  # type: ignore[misc]
    def __init__(self, path: str) -> None:
        self.path = path

    def __iter__(self) -> Iterator[RecordBatch]:
        worker, scales = get_worker_info(), FEATURES | TARGET
        scaled = {name: (col(name) / scale).cast("float32") for name, scale in scales.items()}
        has_landed = col("arr_delay").is_not_null()
        for batch in io.scan(
            self.path, columns=list(scales), batch_rows=1024, shard=(worker.id, worker.num_workers)
        ):
            yield compute.select(batch, scaled, where=has_landed)


def tensor(batch: RecordBatch, names: dict[str, float]) -> torch.Tensor:
    return torch.stack([torch.from_dlpack(batch[name]) for name in names], dim=1)


def main(path: str) -> None:
    # Workers are spawned, since a forked one could not use CUDA. Their batches arrive with no copy.
    loader = DataLoader(
        Flights(path),
        batch_size=None,
        num_workers=4,
        multiprocessing_context="spawn",
        persistent_workers=True,
    )
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(len(FEATURES), 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(3):
        rows, total = 0, 0.0
        for batch in loader:
            features, target = tensor(batch, FEATURES), tensor(batch, TARGET)
            loss = torch.nn.functional.l1_loss(model.to(features.device)(features), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rows, total = rows + len(batch), total + loss.item() * len(batch)
        print(f"epoch {epoch}: {rows} flights, mean error {TARGET['arr_delay'] * total / rows:.1f} minutes")


if __name__ == "__main__":
    main(sys.argv[1])
