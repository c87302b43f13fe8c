"""Real ranks that outlive a scenario. Each job joins them in a new gloo group, as a restarted job would be."""

import datetime
import multiprocessing
import socket

import torch.distributed as dist

from tests.model.drivers import RANK_TIMEOUT, run_rank

_TIMEOUT = datetime.timedelta(seconds=2 * RANK_TIMEOUT)


def _serve(connection, rank, port):
    store = dist.TCPStore("127.0.0.1", port, None, False, _TIMEOUT)
    while True:
        name, scenario, job, root, state, steps = connection.recv()
        own_store = dist.PrefixStore(name, store)
        dist.init_process_group("gloo", store=own_store, rank=rank, world_size=job.world_size, timeout=_TIMEOUT)
        # A rank that left at once would close its sockets while the others are still connecting.
        dist.barrier()
        outcome = run_rank(scenario, job, rank, root, state, steps, real_ranks=True)
        dist.destroy_process_group()
        connection.send(outcome)


class RankPool:
    """Owns the rank processes and their store. It forks, so make it before any thread starts."""

    def __init__(self, size):
        context = multiprocessing.get_context("fork")
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._connections = []
        self._processes = []
        self._jobs = 0
        for rank in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, port))
            process.start()
            theirs.close()
            self._connections.append(ours)
            self._processes.append(process)
        self._store = dist.TCPStore(
            "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )

    def run(self, scenario, job, root, states, steps):
        """Each rank's `Outcome`."""
        self._jobs += 1
        connections = self._connections[: job.world_size]
        for rank, connection in enumerate(connections):
            connection.send((f"job{self._jobs}", scenario, job, root, states[rank], steps[rank]))
        return [connection.recv() for connection in connections]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
