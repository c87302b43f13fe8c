"""What the examples share: joining torchrun's ranks, checkpoints, and a plain training loop."""

import contextlib
import io
import os

import fsspec
import torch
import torch.distributed as dist


@contextlib.contextmanager
def ranks():
    """Gives this rank's device. Works with and without torchrun, on GPUs or CPUs."""
    device = (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if torch.cuda.is_available() else torch.device("cpu")
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **alone)
    torch.manual_seed(0)
    yield device
    dist.barrier()
    dist.destroy_process_group()


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


class Checkpoint:
    """One file, local or in object storage, with the states of some parts."""

    def __init__(self, url, **parts):
        self._fs, self._path = fsspec.url_to_fs(url)
        self._parts = parts

    def save(self):
        """Any one rank's loader state serves all ranks. The file is replaced in one step, so a kill cannot tear it."""
        if dist.get_rank() == 0:
            torch.save({name: part.state_dict() for name, part in self._parts.items()}, buffer := io.BytesIO())
            self._fs.pipe_file(self._path + ".new", buffer.getvalue())
            self._fs.mv(self._path + ".new", self._path)

    def load(self):
        try:
            saved = torch.load(io.BytesIO(self._fs.cat_file(self._path)), "cpu", weights_only=True)
        except FileNotFoundError:
            return False
        for name, part in self._parts.items():
            part.load_state_dict(saved[name])
        return True


def packed_loss(model, batch):
    """Of a transformers model. DDP's mean of these is the mean over all ranks' labels, whoever has more of them."""
    labels = (batch["labels"] != -100).sum()
    dist.all_reduce(labels)
    return model(**batch, num_items_in_batch=labels.clamp(min=1)).loss * dist.get_world_size()


def train(model, device, loader, compute_loss, epochs, lr=3e-3):
    model = torch.nn.parallel.DistributedDataParallel(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    for epoch in range(epochs):
        losses = []
        for batch in loader:
            loss = compute_loss(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        say(f"epoch {epoch}: loss {torch.stack(losses).mean():.4f}")
