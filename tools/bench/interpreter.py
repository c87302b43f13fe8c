"""Calls the benchmark's functions in a Python process that has a chosen version of shardflow."""

import contextlib
import multiprocessing
import sys
from multiprocessing.connection import Connection

import psutil


class Interpreter:
    """Owns one process on a package. It is idle between calls, so that several can take turns."""

    def __init__(self, package):
        self.name = package.name
        self.package = package
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = package.start(__spec__.name, theirs.fileno(), pass_fds=[theirs.fileno()])

    def call(self, function, *arguments):
        """`function` is sent by name, so it uses the other process's shardflow."""
        self._connection.send((function, arguments))
        try:
            result = self._connection.recv()
        except EOFError:
            sys.exit(f"a measurement failed on {self.name}")
        self.package.check([self._process])
        return result

    def close(self):
        self._connection.close()
        with contextlib.suppress(psutil.TimeoutExpired):
            self._process.wait(5)
            return
        for process in [*self._process.children(recursive=True), self._process]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()


def _serve(connection):
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        connection.send(function(*arguments))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
