"""The program that a worker process runs."""

import gc
import os
import pickle
import selectors
import socket
import sys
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


def _reseed() -> None:
    """Or all workers would draw the same numbers. Python's own generator sees to that by itself."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def serve(descriptors: list[tuple[int, int]]) -> None:
    _reseed()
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
                    gc.freeze()  # or each full collection would walk through all that the user's code imports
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
