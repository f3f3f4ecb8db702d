"""Start-up time, memory over a long run, and what unusual programs cost. Needs a POSIX system."""

import compileall
import contextlib
import inspect
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

import gradsan

WATCHED = ("-m", "gradsan", "run")


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def long_run():
    layer = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    for step in range(100_000):
        optimizer.zero_grad()
        layer(torch.randn(2, 4)).tanh().sum().backward()
        optimizer.step()
        if step == 100:
            early = peak_mib()
    print(f"100,000 steps: the process grew by {peak_mib() - early:.1f} MiB")


def large_heap():
    clutter = [[[number] for number in range(1000)] for _ in range(10_000)]
    with gradsan.watch() as watch:
        loss = torch.ones(1, requires_grad=True).exp()
        loss.backward()
        began = time.perf_counter()
        try:
            loss.backward()
        except RuntimeError:
            seconds = time.perf_counter() - began
    print(f"beside {len(clutter) * 1000:,} objects: `{watch.findings[0].names[0]}` named in {seconds:.2f} s")


def fail_twice():
    """The seconds of a backward call that raises."""
    loss = torch.ones(1, requires_grad=True).exp()
    loss.backward()
    began = time.process_time()
    with contextlib.suppress(RuntimeError):
        loss.backward()
    return time.process_time() - began


def repeated_error():
    print(f"a caught error, after the first: {median([fail_twice() for _ in range(200)][1:]) * 1000:.2f} ms")


def long_source(folder):
    body = "    y = a * 2 + b.sum(dim=0)\n    if y.mean() > 0:\n        return [x for x in (y, a)]\n    return y\n"
    filler = "".join(f"def f{i}(a, b):\n{body}" for i in range(3000))
    ending = "print(f'a diagnosis in 15,000 lines: {fail_twice():.2f} s')"
    (script := Path(folder, "long.py")).write_text(
        f"import contextlib, time, torch\n{filler}{inspect.getsource(fail_twice)}{ending}"
    )
    return script


def output_of(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout


def cpu_seconds(run):
    """With those of its own children."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    if run.wait():
        sys.exit(f"failed: {run.args}")
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def start_up():
    """Importing torch varies by more than gradsan adds, so the two runs share one core at the same time."""
    compileall.compile_dir(Path(gradsan.__file__).parent, quiet=1)  # as pip does
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    added = []
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "start.py")).write_text("import torch")
        commands = [[sys.executable, script], [sys.executable, "-m", "gradsan", "run", script]]
        for _ in range(9):
            runs = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands]
            plain, watched = map(cpu_seconds, runs)
            added.append(watched - plain)
    print(f"start-up: {median(added):.2f} s more ({min(added):.2f} to {max(added):.2f})")


if sys.argv[1:]:
    globals()[sys.argv[1]]()
else:
    subprocess.run([sys.executable, __file__, "start_up"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        subprocess.run([sys.executable, "-m", "gradsan", "run", "--json", report, __file__, "long_run"], check=True)
        print(f"its report: {report.stat().st_size} bytes", flush=True)
        print(output_of(*WATCHED, long_source(folder)), output_of(*WATCHED, __file__, "repeated_error"), sep="", end="")
    subprocess.run([sys.executable, __file__, "large_heap"], check=True)
