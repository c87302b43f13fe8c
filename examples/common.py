"""What the examples share: joining torchrun's ranks, and a plain training loop."""

import contextlib
import os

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
