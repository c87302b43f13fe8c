"""Evaluating each sample once, on ranks whose shares differ in size."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils import recursively_apply

from shardflow.loader import Loader

_END = object()


class EvaluationBatches:
    """One evaluation. A rank that has run dry repeats its last batch, since the model may need all ranks.

    What comes of such a batch is left out, as is that of tensor-parallel peers, who have the same batches.
    """

    def __init__(self, loader: Loader, prepare: Callable[[Any], Any], accelerator: Any) -> None:
        self._loader = loader
        self._prepare = prepare
        self._accelerator = accelerator
        self._counts = False  # whether this process's batch does
        self._loss_rows: int | None = None  # of the batch whose loss is gathered next
        self.is_last = False
        self._rows = 0
        self._loss = 0.0  # summed over the labels
        self._labels = 0.0

    def _of_all(self, *numbers: float) -> list[list[float]]:
        """Each process's numbers."""
        device = self._accelerator.device
        own = torch.tensor([numbers], dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)
        return self._accelerator.gather(own).tolist()

    def __iter__(self) -> Iterator[Any]:
        self._loader.set_epoch(0)
        rank = self._loader._look_up_layout().rank
        is_first_peer = self._of_all(rank).index([rank]) == self._accelerator.process_index
        batches = iter(self._loader)
        batch = next(batches)
        has_own = True
        self.is_last = False
        while not self.is_last:
            following = next(batches, _END)
            self._counts = has_own and is_first_peer
            has_own = following is not _END
            self.is_last = not any(more for (more,) in self._of_all(has_own))
            yield self._prepare(batch)
            if has_own:
                batch = following

    def note(self, rows: int, loss: torch.Tensor | None, labels: float) -> None:
        """`loss` is the mean over so many labels."""
        self._loss_rows = None if loss is None else rows
        if self._counts:
            self._rows += rows
            if loss is not None and labels:
                self._loss += loss.item() * labels
                self._labels += labels

    def gather(self, values: Any) -> Any:
        """The rows of all processes that count."""
        if self._loss_rows is not None:  # the Trainer has repeated it for a batch size that it only assumes
            values = values[:1].repeat(self._loss_rows)
            self._loss_rows = None
        return recursively_apply(self._gather_rows, values)

    def _gather_rows(self, own: torch.Tensor) -> torch.Tensor:
        if self._accelerator.num_processes == 1:
            return own
        own = torch.atleast_1d(own)
        counts = [int(count) for (count,) in self._of_all(len(own) * self._counts)]
        padded = self._accelerator.pad_across_processes(own, dim=0)
        parts = self._accelerator.gather(padded.contiguous()).chunk(len(counts))
        return torch.cat([part[:count] for part, count in zip(parts, counts)])

    def totals(self) -> tuple[int, float | None]:
        """Over all ranks, the rows and the mean loss of a label."""
        rows, loss, labels = map(sum, zip(*self._of_all(self._rows, self._loss, self._labels)))
        return int(rows), loss / labels if labels else None
