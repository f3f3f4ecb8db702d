"""Loops that need only PyTorch. Each is the worst case for one of gradsan's costs."""

import torch
from torch import nn


def adam_loop(model, compute_loss, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    def loop():
        for _ in range(steps):
            optimizer.zero_grad()
            compute_loss().backward()
            optimizer.step()

    return loop


def many_small_ops():
    gate, memory, readout = model = nn.ModuleList([nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 1)])
    frames = torch.randn(100, 4, 8)

    def loss():
        hidden, errors = torch.zeros(4, 32), 0
        for frame in frames:
            hidden = (gate(frame) + memory(hidden)).tanh()
            errors = errors + readout(hidden).square().mean()
        return errors

    return adam_loop(model, loss, 300)


def never_repeats():
    cell, frames = nn.Linear(32, 32), torch.randn(300, 4, 32)

    def loss():
        hidden = frames[0]
        for frame in frames[: torch.randint(100, 300, ())]:
            hidden = (frame + cell(hidden)).tanh()
        return hidden.square().mean()

    return adam_loop(cell, loss, 300)


def short_steps():
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    images, digits = torch.randn(64, 784), torch.randint(10, (64,))
    return adam_loop(model, lambda: nn.CrossEntropyLoss()(model(images), digits), 2000)


def transformer():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4)))
    tokens = torch.randn(8, 64, 128)
    return adam_loop(model, lambda: nn.functional.mse_loss(model(tokens), tokens), 60)


def large_heap():
    texts = [[str(row * column % 991) for column in range(40)] for row in range(50_000)]
    model = nn.Sequential(nn.EmbeddingBag(991, 16), nn.Linear(16, 1))

    def loss():
        batch = [[int(word.strip()) for word in texts[row]] for row in torch.randint(50_000, (256,)).tolist()]
        return model(torch.tensor(batch)).square().mean()

    return adam_loop(model, loss, 800)


def many_weights():
    """It has two faults, so the time includes their diagnosis: a layer is in no optimizer, and the losses leak."""
    heads = nn.ModuleList(nn.Linear(2, 2) for _ in range(5000))
    stem = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(heads.parameters(), lr=1e-3)
    losses = []

    def loop():
        for _ in range(24):
            features = stem(torch.randn(2, 2))
            losses.append(torch.stack([head(features) for head in heads]).square().mean())
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()

    return loop


def no_backward():
    def loop():
        total = torch.ones(1, requires_grad=True)
        for _ in range(50_000):
            total = total + 1
        return total

    return loop
