"""CPU time of training loops under gradsan and under anomaly mode, as multiples of a plain run's.

The three runs of a round share one core at the same time, where the system allows, so that a machine
whose speed drifts slows them alike. Each figure is the median of the rounds. Needs a POSIX system.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from statistics import median

import torch
from loops import libraries, plain_torch

OWN_LOOPS = (
    plain_torch.many_small_ops,
    plain_torch.never_repeats,
    plain_torch.short_steps,
    plain_torch.transformer,
    plain_torch.large_heap,
    plain_torch.many_weights,
    plain_torch.no_backward,
)
LIBRARY_LOOPS = (libraries.ppo, libraries.neural_ode, libraries.spiking, libraries.lora, libraries.lora_compiled)
LOOPS = {set_up.__name__: set_up for set_up in OWN_LOOPS + LIBRARY_LOOPS}
# glibc otherwise moves these thresholds as it runs, which makes some runs much slower by chance.
STEADY_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
MAXRSS_PER_MIB = 2**20 if sys.platform == "darwin" else 2**10


def time_loop(name, *, anomaly_mode):
    """Prints the loop's CPU seconds and the peak memory of the process."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    loop = LOOPS[name]()
    torch.set_anomaly_enabled(anomaly_mode)
    began = time.process_time()
    result = loop()  # noqa: F841  # freeing what the loop has made is not part of it
    seconds = time.process_time() - began
    print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MAXRSS_PER_MIB, flush=True)


def start(*arguments):
    environment = os.environ | STEADY_ALLOCATOR
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, *arguments], stdout=pipe, stderr=pipe, text=True, env=environment)


def figures_of(run):
    output, errors = run.communicate()
    if run.returncode:
        sys.exit(f"{run.args} failed:\n{errors}")
    return map(float, output.split()[-2:])


def one_round(name):
    timed = (__file__, "--time", name)
    runs = [start(*timed), start("-m", "gradsan", "run", *timed), start(*timed, "--anomaly-mode")]
    (plain, plain_mib), (watched, watched_mib), (anomaly, _) = map(figures_of, runs)
    return plain, watched / plain, watched_mib - plain_mib, anomaly / plain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="*", help=f"of {', '.join(LOOPS)}; by default those that need only PyTorch")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--time", metavar="LOOP", help="run this loop once, in this process")
    parser.add_argument("--anomaly-mode", action="store_true", help="with --time")
    options = parser.parse_args()
    if options.time:
        time_loop(options.time, anomaly_mode=options.anomaly_mode)
        return
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for name in options.loops or [set_up.__name__ for set_up in OWN_LOOPS]:
        rounds = [one_round(name) for _ in range(options.rounds)]
        plain, watched, added_mib, anomaly = map(median, zip(*rounds, strict=True))
        print(
            f"{name:15} plain {plain:.1f} s  gradsan {watched:.2f}x {added_mib:+.0f} MiB  anomaly mode {anomaly:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    main()
