"""`python`, `cli` and `run` as in `support`, but each Python process is a fork of one that has imported torch.

That saves seconds for each process. It is for tests of what a program or gradsan does. A test of how Python starts or
ends, of what is imported and when, of signals, of containment or of a GPU needs the new interpreters of `support`.
"""

import functools
import multiprocessing
import os
import subprocess
import sys

import support

VARIABLES = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
"""Neither a pool of threads nor CUDA survives a fork."""
# Under a name in angle brackets, gradsan does not take the server's frames for the user's.
BOOT = "import pathlib, sys; exec(compile(pathlib.Path(sys.argv[1]).read_bytes(), '<fork server>', 'exec'), {})"


@functools.cache
def server():
    """It ends with this process, when their connection closes."""
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, "-c", BOOT, support.TESTS / "fork_server.py", str(theirs.fileno())]
    environment = {**os.environ, **VARIABLES, "PYTHONHASHSEED": "0"}  # the seed that trials ask for
    with theirs:
        started = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    return ours, started


def call(function, *arguments, **options):
    """For a function that starts Python with `subprocess`. It must be importable without the tests' folder."""
    if sys.platform != "linux":
        return function(*arguments, **options)
    connection, _ = server()
    connection.send((functools.partial(function, *arguments, **options), {**os.environ, **VARIABLES}))
    result = connection.recv()
    if isinstance(result, Exception):
        raise result
    return result


def run_process(command, *, env, **options):
    return call(subprocess.run, command, env={**env, **VARIABLES}, **options)


python = functools.partial(support.python, run_process=run_process)
cli = functools.partial(support.cli, run_process=run_process)
run = functools.partial(support.run, run_process=run_process)
