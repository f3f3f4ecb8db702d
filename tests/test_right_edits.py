"""Edits that must pass, though something differs between the two runs."""

from test_gradient_check import checker

UNSTEADY = """
    import random, sys, time
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    own, times = random.Random(), torch.zeros(12)
    seen = torch.full((40, 3), own.random())  # as torch.empty, which forks of one process would fill alike
    total = seconds = 0
    for step, x in enumerate(torch.randn(12, 5, 3)):
        start = time.perf_counter()
        optimizer.zero_grad()
        out = model(x)
        first, second = out.pow(2).mean(), (out - 1).abs().mean()
        first.backward(retain_graph=True); second.backward()
        optimizer.step()
        total += first.detach(); seconds += time.perf_counter() - start
        times[step], seen[step] = seconds, x[0]
        memory = sys.getsizeof(total)
"""
SHARED_TRUNK = """
    trunk = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
    left, right = nn.Linear(8, 1), nn.Linear(8, 1)
    optimizer = torch.optim.SGD([*trunk.parameters(), *left.parameters(), *right.parameters()], lr=0.1)
    for x in torch.randn(8, 5, 3):
        optimizer.zero_grad()
        code = trunk(x)
        first = left(code).pow(2).mean()
        second = right(code).pow(2).mean()
        first.backward(); second.backward()
        optimizer.step()
"""
SCALED = """
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler("cpu", 2.0**20)
    for x in torch.randn(12, 16, 4):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            out = model(x).float()
        loss = out.abs().mean() + (out - 30).pow(2).mean().item()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""
BY_HAND = """
    weight = torch.ones(3, requires_grad=True)
    for x in torch.randn(4, 3):
        (weight * x).pow(2).sum().backward()
        gradients = [weight.grad]
        weight.data -= 0.1 * weight.grad
        weight.grad.data.zero_()
"""
LACKING = """
    hidden = nn.Linear(3, 4)(torch.randn(5, 3))
    hidden.sum().backward()
    saliency = torch.zeros(5, 4) if hidden.grad is None else hidden.grad
"""


def test_times_memory_and_rounding_are_no_harm(tmp_path):
    for check in checker(tmp_path, UNSTEADY):
        rejection, lines = check("first.detach()", "first.item()", "nothing")
        assert rejection is None and "steps 1 to 12 and at the end: same 6 parameters, 3 buffers" in lines
        # The bias before a batch norm has only rounding noise for a gradient, which Adam scales up.
        summed = "(first + second).backward()"
        assert check("first.backward(retain_graph=True); second.backward()", summed, "nothing")[0] is None


def test_a_forward_pass_that_runs_again_may_draw_masks_and_move_statistics(tmp_path):
    for check in checker(tmp_path, SHARED_TRUNK):
        assert check("right(code)", "right(trunk(x))", "gradients")[0] is None


def test_a_step_that_a_scaler_skips_counts_as_an_update(tmp_path):
    for check in checker(tmp_path, SCALED):
        assert check(".item()", "", "gradients")[0] is None
        rejection, lines = check("out.abs()", "out.clone().abs()", "nothing")
        assert rejection is None and "the GradScaler skips the update" in lines
        assert "to 12: same loss; same gradients for 4 of 4 parameters" in lines


def test_a_gradient_may_be_dropped_instead_of_zeroed(tmp_path):
    for check in checker(tmp_path, BY_HAND):
        assert check("weight.grad.data.zero_()", "weight.grad = None", "later-steps")[0] is None


def test_a_program_may_read_the_gradient_that_it_lacked(tmp_path):
    for check in checker(tmp_path, LACKING):
        assert check("hidden.sum()", "hidden.retain_grad(); hidden.sum()", "nothing")[0] is None
