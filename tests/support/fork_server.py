"""Imports modules once, and forks a process for each script. Usage: CONNECTION MODULE... See launcher.py.

Unlike a child of multiprocessing, a script here ends as under `python`: its exit handlers run, and its objects go.
"""

import gc
import importlib
import os
import runpy
import sys
import types
from multiprocessing.connection import Connection
from pathlib import Path


def serve(connection):
    """Returns only in a forked process, with what that is to run."""
    while True:
        try:
            kind, details = connection.recv()
        except EOFError:
            os._exit(0)
        if kind == "poll":
            ended, status = os.waitpid(details, os.WNOHANG)
            connection.send(os.waitstatus_to_exitcode(status) if ended else None)
        elif pid := os.fork():
            connection.send(pid)
        else:
            connection.close()
            return details


def run_script(arguments, cwd, environment, stdout, stderr):
    for number, path in ((1, stdout), (2, stderr)):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    # Fresh processes would not draw the same numbers. Python's own generator sees to that by itself.
    importlib.import_module("numpy.random").seed()
    importlib.import_module("torch").default_generator.seed()
    if arguments[0] == "-m":
        run_module(arguments[1:])
    else:
        run_file(arguments)


def run_module(arguments):
    sys.argv = arguments
    sys.path[0] = os.getcwd()
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


def run_file(arguments):
    script = Path(arguments[0]).resolve()
    sys.argv = arguments
    sys.path[0] = str(script.parent)
    main = types.ModuleType("__main__")
    main.__file__ = str(script)
    sys.modules["__main__"] = main
    exec(compile(script.read_bytes(), script, "exec"), vars(main))


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[2:]:
        importlib.import_module(name)
    gc.freeze()  # or each script's collections would walk through these modules, and so copy their pages
    gc.enable()
    run_script(**serve(Connection(int(sys.argv[1]))))
