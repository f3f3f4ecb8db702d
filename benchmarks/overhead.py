"""CPU time of five training loops under gradsan and under anomaly mode, as multiples of a plain run's.

The three runs of a round share one core at the same time, where the system allows, so that a machine
whose speed drifts slows them alike. Each figure is the median of the rounds: `overhead.py [ROUNDS]`.
"""

import os
import subprocess
import sys
import time
from statistics import median

import torch
from torch import nn


def many_small_ops():
    gate, memory, readout = model = nn.ModuleList([nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 1)])
    frames = torch.randn(100, 4, 8)

    def loss():
        hidden, errors = torch.zeros(4, 32), 0
        for frame in frames:
            hidden = (gate(frame) + memory(hidden)).tanh()
            errors = errors + readout(hidden).square().mean()
        return errors

    return model, loss, 300


def never_repeats():
    cell, frames = nn.Linear(32, 32), torch.randn(300, 4, 32)

    def loss():
        hidden = frames[0]
        for frame in frames[: torch.randint(100, 300, ())]:
            hidden = (frame + cell(hidden)).tanh()
        return hidden.square().mean()

    return cell, loss, 300


def short_steps():
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    images, digits = torch.randn(64, 784), torch.randint(10, (64,))
    return model, lambda: nn.CrossEntropyLoss()(model(images), digits), 2000


def transformer():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4)))
    tokens = torch.randn(8, 64, 128)
    return model, lambda: nn.functional.mse_loss(model(tokens), tokens), 60


def large_heap():
    texts = [[str(row * column % 991) for column in range(40)] for row in range(50_000)]
    model = nn.Sequential(nn.EmbeddingBag(991, 16), nn.Linear(16, 1))

    def loss():
        batch = [[int(word.strip()) for word in texts[row]] for row in torch.randint(50_000, (256,)).tolist()]
        return model(torch.tensor(batch)).square().mean()

    return model, loss, 800


def train(name, mode):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    model, loss, steps = globals()[name]()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    torch.set_anomaly_enabled(mode == "anomaly")
    began = time.process_time()
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    print(time.process_time() - began)


def one_round(name):
    steady_allocator = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "env": os.environ | steady_allocator}
    ways = [([], "plain"), (["-m", "gradsan", "run"], "plain"), ([], "anomaly")]
    runs = [subprocess.Popen([sys.executable, *prefix, __file__, name, mode], **options) for prefix, mode in ways]
    plain, watched, anomaly = (float(run.communicate()[0]) for run in runs)
    return plain, watched / plain, anomaly / plain


if len(sys.argv) == 3:
    train(*sys.argv[1:])
else:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for name in ("many_small_ops", "never_repeats", "short_steps", "transformer", "large_heap"):
        rounds = [one_round(name) for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3)]
        print(
            "{:15} plain {:.1f} s  gradsan {:.2f}x  anomaly mode {:.2f}x".format(
                name, *map(median, zip(*rounds, strict=True))
            ),
            flush=True,
        )
