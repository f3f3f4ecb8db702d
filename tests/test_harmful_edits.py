"""Edits that do harm where losses and gradients do not show it."""

import pytest
from test_gradient_check import checker

TRAINING = """
    import copy, io, random
    def smoother():
        mean = 0.0
        def track(value):
            nonlocal mean
            mean = 0.9 * mean + 0.1 * value
        return track
    def main():
        model, track = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)), smoother()
        target, ema = copy.deepcopy(model), copy.deepcopy(model).requires_grad_(False)
        table = nn.Embedding(20_000, 16).requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for step, x in enumerate(torch.randn(8, 5, 3)):
            optimizer.zero_grad()
            out = model(x)
            first, second = out.pow(2).mean(), (out - 1).abs().mean() + model[0].weight.sum().item()
            first.backward(retain_graph=True); second.backward()
            optimizer.step()
            scheduler.step()
            track(first.item())
            if step % 4 == 3:
                target.load_state_dict(model.state_dict())
            for e, p in zip(ema.parameters(), model.parameters()):
                e.mul_(0.99).add_(p.detach(), alpha=0.01)
        torch.save(model.state_dict(), io.BytesIO())
    main()
"""
CARRIED = """
    model, state = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5)), torch.zeros(5, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data, order = torch.randn(100, 3), torch.Generator().manual_seed(1)
    def batch():
        return data[torch.randint(100, (5,), generator=order)]
    for step in range(8):
        optimizer.zero_grad()
        state = model(batch() + state).tanh()
        state.pow(2).mean().backward()
        optimizer.step()
"""
RANKS = """
    import os
    import torch.distributed as dist
    def train(rank, store):
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
        model, average = nn.parallel.DistributedDataParallel(nn.Linear(3, 1)), torch.zeros(1, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(8, 5, 3):
            optimizer.zero_grad()
            model(x + rank).pow(2).mean().backward()
            optimizer.step()
            average.lerp_(model.module.weight.detach(), weight=0.1)
        dist.barrier()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.multiprocessing.start_processes(train, (f"file://{__file__}.store",), 2, start_method="fork")
"""
FAILS_AT_ONCE = """
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    shadow = {name: p.detach().clone() for name, p in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in torch.randn(8, 5, 3):
        optimizer.zero_grad()
        out = model(x)
        first, second = out.pow(2).mean(), (out - 1).abs().mean()
        first.backward(); second.backward()
        optimizer.step()
        for name, p in model.named_parameters():
            shadow[name].mul_(0.9).add_(p.detach(), alpha=0.1)
"""
NO_BACKWARD = """
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).eval()
    print(model(torch.randn(5, 3)).sum())
"""
STEP, SUM = "optimizer.step()", "(first + second).backward()"
ROUNDING = {"first.backward(retain_graph=True); second.backward()": SUM}
RECONNECT = {".sum().item()": ".sum()"}
DECAY = {"alpha=0.01)": "alpha=0.01); e.mul_(0.99).detach_()"}
HARM = {
    "average": (DECAY, "nothing", "step 2: `ema[0].weight` in main()"),
    "closure": ({"track(first.item())": "track(first.item()); track(1.0)"}, "nothing", "`mean` in track()"),
    "generator": ({STEP: f"{STEP}; random.random()"}, "nothing", "the random generator of `random`"),
    "one row": ({STEP: f"{STEP}; table.weight[12_346] = 0"}, "nothing", "`table.weight`"),
    "later step": ({STEP: f"{STEP}; target[0].bias.data *= step != 5"}, "nothing", "step 7: `target[0].bias`"),
    "after the loop": (
        ROUNDING | {"torch.save(": "model[0].weight.data *= 0.5; torch.save("},
        "nothing",
        "at the end: `model[0].weight` in main()",
    ),
    "hidden by rounding": (ROUNDING | {STEP: f"{STEP}; model[0].weight.data *= 0.1"}, "nothing", "`model[0].weight`"),
    "schedule": (RECONNECT | {STEP: f"{STEP}; scheduler.step()"}, "gradients", "`scheduler.last_epoch`"),
    "average of other weights": (RECONNECT | DECAY, "gradients", "`ema[0].weight`"),
}


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    yield from checker(tmp_path_factory.mktemp("training"), TRAINING)


@pytest.mark.parametrize("name", HARM)
def test_harm_beside_the_training_is_refused(training, name):
    edits, changes, rejection = HARM[name]
    assert rejection in training(edits.keys(), edits.values(), changes)[0]


def test_the_same_edits_pass_without_the_harm(training):
    rejection, lines = training(ROUNDING.keys(), ROUNDING.values(), "nothing")
    assert rejection is None and "at the end: same 13 parameters" in lines
    assert training(RECONNECT.keys(), RECONNECT.values(), "gradients")[0] is None


def test_a_detach_leaves_the_mode_and_the_order_of_data_alone(tmp_path):
    detached = f"{STEP}; state = state.detach()"
    for check in checker(tmp_path, CARRIED):
        assert "step 2: `model.training`" in check(STEP, f"{detached}; model.eval()", "later-steps")[0]
        assert "step 2: `order`" in check(STEP, f"{detached}; batch()", "later-steps")[0]


def test_a_small_drift_on_one_rank_is_refused(tmp_path):
    for check in checker(tmp_path, RANKS):
        assert "`average` in train()" in check("weight=0.1", "weight=0.1 + 0.001 * rank", "nothing")[0]


def test_harm_behind_the_call_that_failed_is_refused(tmp_path):
    edits = {"first.backward(); second.backward()": SUM, "alpha=0.1)": "alpha=0.1).mul_(0.9)"}
    for check in checker(tmp_path, FAILS_AT_ONCE):
        assert "step 2: `shadow['0.weight']`" in check(edits.keys(), edits.values(), "nothing")[0]


def test_harm_in_a_program_without_a_backward_call_is_refused(tmp_path):
    for check in checker(tmp_path, NO_BACKWARD):
        assert "at the end: `model[1].running_mean`" in check(".eval()", "", "nothing")[0]
