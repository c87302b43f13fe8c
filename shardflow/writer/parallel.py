"""Running one function over chunks of work, in line or on any pool, with the results in order."""

import contextlib
import functools
import os
import pickle
import socket
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

from shardflow.limits import check_int
from shardflow.pools.channel import dumps, forget_classes
from shardflow.pools.processes import Processes
from shardflow.pools.threads import Handler, thread_pool

_SHARED_MODULES = ("shardflow.writer.convert",)  # imported once for all worker processes


def _process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


@functools.lru_cache(maxsize=1)  # an older handler's classes may have been overwritten since
def _load(handler: bytes, sender: tuple[str, int]) -> Handler:
    if sender != _process():  # a class may have changed since an earlier write sent it here
        forget_classes()
    return pickle.loads(handler)


def _ignore(step: int) -> None:
    pass


def _call(handler: bytes, sender: tuple[str, int], message: Any) -> Any:
    """An executor has no start-up hook, so the handler travels with each task and is unpickled once."""
    return _load(handler, sender)(message, _ignore)


def _submit(executor: Executor, function: Callable[[Any], Any], message: Any) -> Future[Any]:
    return executor.submit(function, message)


def in_order(
    handler: Handler, messages: Iterable[Any], workers: int, processes: bool, executor: Executor | None
) -> Generator[Any, None, None]:
    """With an executor, `workers` only says how many tasks it can run at once."""
    if not check_int(workers, "workers", 0) and not executor:
        yield from (handler(message, _ignore) for message in messages)
        return
    running: deque[Future[Any]] = deque()
    with contextlib.ExitStack() as stack:
        submit: Callable[[Any], Future[Any]]
        if isinstance(executor, ThreadPoolExecutor):
            submit = functools.partial(_submit, executor, lambda message: handler(message, _ignore))
        elif executor:
            submit = functools.partial(_submit, executor, functools.partial(_call, dumps(handler), _process()))
        else:
            pool = Processes(workers, handler, _SHARED_MODULES) if processes else thread_pool(workers, handler)
            submit = stack.enter_context(contextlib.closing(pool)).submit
        stack.callback(lambda: [task.cancel() for task in running])
        for message in messages:
            running.append(submit(message))
            if len(running) > 2 * (workers or 8):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
