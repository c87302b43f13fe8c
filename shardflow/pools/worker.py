"""The program that a worker process runs."""

import gc
import os
import pickle
import selectors
import signal
import socket
import sys
import threading
import time
import traceback
from typing import Any

from shardflow.errors import ShardflowError
from shardflow.pools.channel import Channel, dumps


def _portable(error: BaseException) -> tuple[BaseException, str]:
    text = "".join(traceback.format_exception(error))
    try:
        pickle.loads(dumps(error))
    except Exception:
        error = ShardflowError("".join(traceback.format_exception_only(error)).strip())
    return error, text


def _watch(parent: int) -> None:
    """A worker that is stuck in user code would not see its socket close."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def main(parent: int, descriptors: list[tuple[int, int]]) -> None:
    # Schedulers signal a whole job. The trainer may want more batches before it saves, and ends us itself.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    threading.Thread(target=_watch, args=(parent,), daemon=True).start()
    selector = selectors.PollSelector()
    for connection, file in descriptors:
        os.set_inheritable(connection, False)
        os.set_inheritable(file, False)
        selector.register(connection, selectors.EVENT_READ, Channel(socket.socket(fileno=connection), file))
    handler: Any = None
    while True:
        for ready, _ in selector.select():
            channel = ready.data
            try:
                message = channel.receive()
                if handler is None:
                    handler, pillow_settings = pickle.loads(message)
                    pillow_settings.apply()
                    result = None
                    gc.freeze()  # or each full collection would walk through all of torch
                else:
                    result = handler(message, channel.report)
                sys.stdout.flush()  # we end by being killed
                channel.send((True, result))
                del message, result
            except BaseException as error:
                try:
                    channel.send((False, _portable(error)))
                except ConnectionError:
                    os._exit(0)
