"""Wall time of two training loops on a CUDA device, under gradsan and under anomaly mode: `gpu.py [ROUNDS]`."""

import subprocess
import sys
import time
from statistics import median

import torch
from torch import nn


def launch_bound():
    """The device is mostly idle, so whatever the processor does more shows in full."""
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)), torch.randn(64, 784), 3000


def transformer():
    layers = (nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(12))
    return nn.Sequential(*layers), torch.randn(32, 512, 768), 100


def train(name, mode):
    model, batch, steps = globals()[name]()
    model, batch = model.cuda(), batch.cuda()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    torch.set_anomaly_enabled(mode == "anomaly")
    for step in range(steps + 1):
        if step == 1:  # the first loads the kernels
            torch.cuda.synchronize()
            began = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
    torch.cuda.synchronize()
    print(time.perf_counter() - began)


def seconds(prefix, name, mode):
    command = [sys.executable, *prefix, __file__, name, mode]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


if not torch.cuda.is_available():
    sys.exit("this benchmark needs a CUDA device")
if len(sys.argv) == 3:
    train(*sys.argv[1:])
else:
    ways = [([], "plain"), (["-m", "gradsan", "run"], "plain"), ([], "anomaly")]
    for name in ("launch_bound", "transformer"):
        count = int(sys.argv[1]) if sys.argv[1:] else 3
        rounds = [[seconds(prefix, name, mode) for prefix, mode in ways] for _ in range(count)]
        plain, watched, anomaly = map(median, zip(*rounds, strict=True))
        print(f"{name:13} plain {plain:.1f} s  gradsan {watched / plain:.2f}x  anomaly mode {anomaly / plain:.2f}x")
