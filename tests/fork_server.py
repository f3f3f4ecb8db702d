"""Imports torch and gradsan once, and then answers the calls of `forked.py`, each in a fork of its own.

In those, `subprocess.Popen` starts Python by forking without exec. So gradsan's launcher, a trial's supervisor and the
program are real processes with their real parents and containment, but none of them imports torch again.
"""

import _thread
import atexit
import contextlib
import gc
import importlib
import os
import pkgutil
import queue
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType

import numpy.random
import torch

import gradsan

TORCHRUN = ["-m", "torch.distributed.run"]
PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.run"]
NOT_PRELOADED = ("gradsan.__main__", "gradsan.integrations.")
READ_AT_START = ("PYTHON", "OMP_", "TORCH_COMPILE")
"""Prefixes of the variables that would come too late for a fork."""
IMITATED = ("PYTHONPATH", "PYTHONHASHSEED", "PYTHONDONTWRITEBYTECODE")

first_environment = dict(os.environ)
first_path = sys.path[1:]
first_thresholds = gc.get_threshold()
real_popen = subprocess.Popen.__init__
real_execv = os.execv


def serve(connection):
    preload()
    subprocess.Popen.__init__ = forking_popen
    while True:
        try:
            request = connection.recv()
        except EOFError:
            os._exit(0)
        answering = os.fork()
        if answering == 0:
            answer(connection, *request)
        if os.waitpid(answering, 0)[1]:
            connection.send(RuntimeError("the fork that had to answer has died"))


def preload():
    for name in PRELOADED:
        importlib.import_module(name)
    for module in pkgutil.walk_packages(gradsan.__path__, "gradsan."):
        if not module.name.startswith(NOT_PRELOADED):
            importlib.import_module(module.name)
    gc.collect()
    gc.freeze()


def answer(connection, call, environment):
    try:
        set_environment(environment)
        connection.send(call())
    except Exception:
        connection.send(RuntimeError(traceback.format_exc()))
    os._exit(0)


def set_environment(environment):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None


def forking_popen(popen, args, **options):
    environment = dict(options.get("env") or os.environ)
    if options.get("shell") or not can_fork(args, environment):
        return real_popen(popen, args, **options)
    before_exec = options.pop("preexec_fn", None)
    errors = queue.SimpleQueue()

    def instead_of_exec():
        if before_exec:
            before_exec()
        reset_process(environment)
        interpret(args)

    def start():
        try:
            real_popen(popen, args, preexec_fn=instead_of_exec, **options)
            errors.put(None)
        except Exception as error:
            errors.put(error)
        threading.Event().wait()  # a trial's program is killed when the thread that started it ends

    # A new thread gives the fork an empty stack. One of `threading` would also pass on that it is a daemon.
    _thread.start_new_thread(start, ())
    if error := errors.get():
        raise error


def can_fork(command, environment):
    if command[0] != sys.executable or early_variables(environment) != early_variables(first_environment):
        return False
    if not all(folder.startswith(gradsan.__path__[0]) for folder in added_folders(environment)):
        return False  # they may hide a module that is already loaded
    words = words_of(command)
    return words[0] == "-m" or words[0].endswith(".py") or is_supervisor(words)


def early_variables(environment):
    names = [name for name in environment if name.startswith(READ_AT_START) and name not in IMITATED]
    return {name: environment[name] for name in names}


def added_folders(environment):
    folders = environment.get("PYTHONPATH", "").split(os.pathsep)
    return [folder for folder in folders if folder and os.path.abspath(folder) not in first_path]


def words_of(command):
    return command[2:] if command[1] == "-u" else command[1:]


def is_supervisor(words):
    return words[0] == "-c" and "gradsan.trials.sandbox" in words[1]


def reset_process(environment):
    """Leaves of the parent what exec and the start of Python would leave."""
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    set_environment(environment)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", buffering=1, closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    sys.dont_write_bytecode = bool(environment.get("PYTHONDONTWRITEBYTECODE"))
    weakref.finalize._registry.clear()  # or the parent's temporary folders would be removed at exit
    gc.freeze()
    gc.set_threshold(*first_thresholds)
    gc.enable()
    torch.default_generator.seed()
    numpy.random.seed()


def interpret(command):
    """Does what `python` does with these arguments, and ends the process."""
    status = 0
    try:
        run_main(command)
    except SystemExit as stop:
        status = stop.code or 0
        if not isinstance(status, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException as error:
        status = 1
        show_traceback(error)
    try:
        shut_down()
    finally:
        os._exit(status)


def run_main(command):
    words = words_of(command)
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    sys.orig_argv = list(command)
    sys.argv = [words[0], *words[2:]] if words[0] in ("-m", "-c") else list(words)
    sys.path[:] = [*added_folders(os.environ), *first_path]
    # torchrun goes unwatched here, since its ranks are forks of it and must start with no session.
    if not (words[:2] in (["-m", "gradsan"], TORCHRUN) or is_supervisor(words)):
        subprocess.Popen.__init__ = real_popen
        customize_site()
    if words[0] == "-m":
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(words[1])
    elif words[0] == "-c":
        sys.path.insert(0, "")
        exec(words[1], vars(main))
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(words[0])))
        run_file(os.path.abspath(words[0]), vars(main))


def customize_site():
    """gradsan's `sitecustomize` starts the watch. In the trial of an edited script, it starts Python again."""
    os.execv = lambda _, command: interpret(command)
    for folder in added_folders(os.environ):
        run_file(os.path.join(folder, "sitecustomize.py"), {"__name__": "sitecustomize"})
    os.execv = real_execv


def run_file(path, namespace):
    namespace["__file__"] = path
    exec(compile(Path(path).read_bytes(), path, "exec"), namespace)


def show_traceback(error):
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    error.with_traceback(trace or error.__traceback__)
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, error.__traceback__
    sys.excepthook(sys.last_type, sys.last_value, sys.last_traceback)


def shut_down():
    threading._shutdown()
    atexit._run_exitfuncs()
    vars(sys.modules["__main__"]).clear()  # so that the files which the program left open are written
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


serve(Connection(int(sys.argv[2])))
