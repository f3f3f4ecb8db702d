"""gradsan.grads and `gradsan grads`. The oracle is .grad in a plain run."""

import copy
import json
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import forked
import gradsan
import support
from gradsan._torch import tensor_info
from gradsan.session import current
from gradsan.session.findings import FindingLog
from gradsan.session.session import Session
from gradsan.session.views import base
from gradsan.session.views.gradients import GradientView

MODEL = """
    import json
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.spare, self.behind = nn.Linear(8, 1), nn.Linear(8, 8), nn.Linear(4, 8)
            self.body, self.stem = nn.Linear(8, 8), nn.Linear(4, 8)
            self.fixed = nn.Linear(8, 8).requires_grad_(False)
        def forward(self, x):
            side = self.behind(x).detach()
            return self.head(self.body(self.fixed(self.stem(x).relu()) * 1e-5 + side))
    model, told = Net(), {}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    def flat(tensors):
        return torch.cat([tensor.detach().flatten() for tensor in tensors])
    def step_and_tell(step, update):
        layers = {name: layer for name, layer in model.named_children() if layer.weight.grad is not None}
        grads = {name: flat(p.grad for p in layer.parameters()) for name, layer in layers.items()}
        old = {name: flat(layer.parameters()) for name, layer in layers.items()}
        update()
        moved = {name: (flat(layers[name].parameters()) - old[name]).norm() / old[name].norm() for name in layers}
        told[step] = {n: [g.norm().item(), moved[n].item(), (g == 0).float().mean().item()] for n, g in grads.items()}
        model.zero_grad()
"""
LOOPS = {
    "plain": """
    for step in range(1, 41):
        model(torch.randn(2, 4)).pow(2).mean().backward()
        step_and_tell(step, optimizer.step)
    """,
    "scaled": """
    scaler = torch.amp.GradScaler("cpu", growth_interval=7)
    for step in range(1, 41):
        scaler.scale(model(torch.randn(2, 4)).pow(2).mean()).backward()
        scaler.unscale_(optimizer)
        step_and_tell(step, lambda: (scaler.step(optimizer), scaler.update()))
    """,
    "accumulated": """
    for step in range(1, 163):  # the last step is left unfinished
        model(torch.randn(2, 4)).pow(2).mean().backward()
        if step % 4 == 0:
            step_and_tell(step // 4, optimizer.step)
    """,
}


def grads_of(source, folder, *options):
    support.write(folder, source)
    done = forked.cli("grads", "--json", "report.json", *options, "main.py", cwd=folder)
    report = json.loads((folder / "report.json").read_text())
    assert (done.returncode, report["notices"]) == (0, [])
    return done, report["gradients"]


@pytest.mark.parametrize("loop", LOOPS)
def test_the_table_has_the_plain_runs_gradients_in_forward_order_with_reasons(loop, tmp_path):
    done, found = grads_of(MODEL + LOOPS[loop] + "print(json.dumps(told))", tmp_path)
    assert done.stdout == forked.python("main.py", cwd=tmp_path).stdout
    told, rows = json.loads(done.stdout), {row["name"]: row for row in found["rows"]}
    assert [sample["step"] for sample in found["samples"]] == [*range(1, 11), 12, 15, 18, 22, 27, 33]
    for sample in found["samples"]:
        assert sample["norms"] == pytest.approx(
            {name: one[0] for name, one in told[str(sample["step"])].items()}, rel=1e-4
        )
    for name, expected in told[str(found["step"])].items():
        assert [rows[name][key] for key in ("norm", "update", "zeros")] == pytest.approx(expected, rel=1e-4)
    assert [name for name in rows if name not in ("spare", "behind")] == ["stem", "fixed", "body", "head"]
    cut = f"cut at main.py:{support.line_of(tmp_path / 'main.py', 'side =')}"
    assert {n: row["reason"] for n, row in rows.items() if row["reason"]} == {
        "fixed": "frozen",
        "spare": "unused",
        "behind": cut,
    }
    assert [name for name, row in rows.items() if row["mark"]] == ["stem"]
    assert "the gradient vanishes; watched" in done.stderr
    assert found["conclusions"][-1] == f"No gradient reaches `behind`: {cut}."


def test_adversaries_each_get_the_gradient_of_their_own_loss(tmp_path):
    source = """
        G, D, offset = nn.Linear(2, 2), nn.Linear(2, 1), torch.ones(2, requires_grad=True)
        for_g, for_d = torch.optim.SGD([*G.parameters(), offset], lr=0.1), torch.optim.SGD(D.parameters(), lr=0.1)
        for step in range(99):
            fake = G(torch.randn(4, 2)) + offset
            for_d.zero_grad()
            D(fake.detach()).pow(2).mean().backward()
            print(torch.cat([D.weight.grad[0], D.bias.grad]).norm().item())
            for_d.step()
            for_g.zero_grad()
            D(fake).mean().mul(9).backward()
            for_g.step()
    """
    done, found = grads_of(source, tmp_path, "--steps", "3")
    assert [sample["norms"]["D"] for sample in found["samples"]] == pytest.approx(list(map(float, done.stdout.split())))
    assert [row["name"] for row in found["rows"]] == ["G", "offset", "D"]


def test_from_python_with_a_scaler_and_a_rehearsed_step():
    model = nn.Sequential(nn.Embedding(10, 4, sparse=True), nn.Linear(4, 1))
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.5), torch.amp.GradScaler("cpu")
    assert "after backward()" in str(gradsan.grads(model))
    with gradsan.watch():
        scaler.scale(model(torch.tensor([1, 1, 2])).sum()).backward()
        old = model[0].weight.detach().clone()
        embedding, _ = gradsan.grads(model, optimizer)
    assert torch.equal(model[0].weight, old)
    scaler.step(optimizer)
    expected = [
        model[0].weight.grad.to_dense().norm().item(),
        ((model[0].weight - old).norm() / old.norm()).item(),
        0.8,
    ]
    assert [embedding.norm, embedding.update, embedding.zeros] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("is_watched", [False, True])
def test_with_a_scaler_a_norm_is_right_or_absent_at_each_point_of_the_step(is_watched):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 1, bias=False))
    first, second = (torch.optim.SGD(layer.parameters(), lr=1e-3) for layer in model)
    scaler, x = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=10), torch.ones(2)
    actions = [
        lambda: scaler.scale(model(x).sum()).backward(),
        lambda: scaler.unscale_(first),
        lambda: scaler.unscale_(second),
        lambda: (scaler.step(first), scaler.step(second)),
        scaler.update,
    ]
    with gradsan.watch() if is_watched else nullcontext():
        for step in range(1, 41):
            model.zero_grad()
            twin = copy.deepcopy(model)
            expected = [grad.norm().item() for grad in torch.autograd.grad(twin(x).sum(), twin.parameters())]
            for point, action in enumerate(actions):
                action()
                if step in (1, 40):
                    found = gradsan.grads(model)
                    is_known = is_watched or point in (2, 3)
                    assert [row.norm for row in found] == (pytest.approx(expected) if is_known else [None, None])
                    assert is_known or "unscale_()" in str(found)


def stack(depth, *parts):
    torch.manual_seed(0)
    return nn.Sequential(*(part() for _ in range(depth) for part in (lambda: nn.Linear(16, 16), *parts)))


def grads_after(model, optimizer=None, steps=1):
    x, target = torch.randn(2, 4, 5, 16)
    for step in range(steps):
        if step:
            optimizer.step()
        model.zero_grad()
        (model(x) - target).pow(2).mean().backward()
    return gradsan.grads(model, optimizer)


def test_a_vanishing_gradient_is_the_conclusion_even_below_the_range_of_float32_squares():
    model = stack(30, nn.Sigmoid)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    found = grads_after(model, optimizer)
    norms = [torch.cat([p.grad.double().flatten() for p in layer.parameters()]).norm().item() for layer in model[::2]]
    assert found.rows[0].norm == pytest.approx(norms[0], rel=1e-5, abs=0) and norms[0] < 1e-23
    (marked,) = [i for i, row in enumerate(found) if row.mark]
    assert norms[marked] < norms[-1] / 1000 < norms[marked + 2]
    assert str(found).startswith(f"The gradient vanishes on its way to the input, in {marked + 1} layers from `0` to")

    old = copy.deepcopy(model)
    optimizer.step()
    pairs = zip(old[::2], model[::2], strict=True)
    is_still = [torch.equal(a.weight, b.weight) and torch.equal(a.bias, b.bias) for a, b in pairs]
    assert [row.stuck == "the update rounds away in float32" for row in found] == is_still and any(is_still)


class Amplify(nn.Module):
    """Its derivative is large, and its values are not."""

    def forward(self, x):
        return (20 * x).sin()


def test_an_exploding_gradient_is_the_conclusion():
    assert grads_after(stack(8, Amplify)).conclusions[0].startswith("The gradient explodes on its way to the input")


class LowRank(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(16, 16).requires_grad_(False)
        self.down, self.up = nn.Linear(16, 2, bias=False), nn.Linear(2, 16, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return x + self.base(x) + self.up(self.down(x))


def zeroed_last(model):
    for parameter in model[-1].parameters():
        nn.init.zeros_(parameter)
    return model


HEALTHY = {
    "low rank": lambda: nn.Sequential(LowRank(), LowRank(), LowRank()),
    "one adapter and a head": lambda: nn.Sequential(LowRank(), nn.Linear(16, 1)),
    "a head that starts at zero": lambda: zeroed_last(stack(3)),
    "relu": lambda: stack(4, nn.ReLU),
    "transformer": lambda: nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32) for _ in range(4))),
}


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_gets_no_remark(name, steps):
    torch.manual_seed(0)
    model = HEALTHY[name]()
    found = grads_after(model, torch.optim.Adam(model.parameters(), lr=1e-5), steps)
    assert (found.problem, [row.name for row in found if row.mark or row.stuck]) == ("", [])


def test_frozen_layers_are_folded():
    text = str(grads_after(HEALTHY["low rank"]()))
    assert "3 frozen layers" in text and "base" not in text


def viewed(source, folder, steps=None):
    """What `gradsan grads` measures, in this process."""
    view = GradientView(steps)
    session = Session(FindingLog(), also=[view])
    view.join(session)
    current.push(session)
    try:
        error, _ = support.execute(support.write(folder, source))
    finally:
        current.pop(session, "finished")
    assert isinstance(error, SystemExit) if steps else error is None
    return view.result


def test_a_layer_that_does_not_move_gets_its_true_reason(tmp_path):
    source = """
        names = ["fine", "forgotten", "resting", "cleared", "restored", "unstepped", "coarse"]
        model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
        model["coarse"].bfloat16()
        scale = torch.ones(1, requires_grad=True)
        rates = {"fine": 0.1, "resting": 0.0, "cleared": 0.1, "restored": 0.1, "coarse": 1e-6}
        optimizer = torch.optim.SGD([{"params": model[n].parameters(), "lr": rate} for n, rate in rates.items()])
        other = torch.optim.SGD(model["unstepped"].parameters(), lr=0.1)
        kept = {key: value.clone() for key, value in model["restored"].state_dict().items()}
        while True:
            x = torch.randn(3, 2, requires_grad=True)
            model.zero_grad()
            (scale * sum(layer(x.to(layer.weight.dtype)).sum() for layer in model.values())).backward()
            model["cleared"].zero_grad(set_to_none=False)
            optimizer.step()
            model["restored"].load_state_dict(kept)
    """
    assert {row.name: row.stuck for row in viewed(source, tmp_path, steps=3)} == {
        "fine": "",
        "forgotten": "in no optimizer",
        "resting": "the learning rate is 0",
        "cleared": "the gradient was cleared before step()",
        "restored": "the old values were put back after step()",
        "unstepped": "the optimizer has not taken a step yet",
        "coarse": "the update rounds away in bfloat16",
        "scale": "in no optimizer",
    }


@pytest.mark.parametrize("loss", ["remade", "remade * 2"])
def test_a_loss_that_is_a_leaf_is_no_layer(loss, tmp_path):
    source = f"""
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            remade = torch.tensor(model(torch.ones(2)).item(), requires_grad=True)
            ({loss}).backward()
            optimizer.step()
    """
    found = viewed(source, tmp_path)
    assert [row.name for row in found] == ["Linear"] and found.problem == "no gradient reaches 1 layer"


def test_a_gradient_that_grows_from_step_to_step_explodes(tmp_path):
    source = """
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=10)
        for _ in range(4):
            optimizer.zero_grad()
            model(torch.ones(2)).pow(2).sum().backward()
            optimizer.step()
    """
    assert viewed(source, tmp_path).conclusions[0].startswith("The gradient explodes as training goes on")


def test_networks_that_only_share_a_loss_are_not_compared():
    actor, critic = (nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)) for _ in range(2))
    for weights in ((1, 1e5), (1e5, 1)):
        x = torch.randn(64, 4)
        loss = weights[0] * actor(x).square().mean() + weights[1] * critic(x).square().mean()
        loss.backward()
        both = nn.ModuleList([actor, critic])
        assert gradsan.grads(both).problem == ""
        both.zero_grad()


def test_a_student_that_starts_as_its_teacher_does_not_explode(tmp_path):
    source = """
        import copy
        student = nn.Linear(4, 5)
        teacher = copy.deepcopy(student).requires_grad_(False)
        optimizer = torch.optim.AdamW(student.parameters())
        for x in torch.randn(8, 32, 4):
            optimizer.zero_grad()
            F.kl_div(student(x).log_softmax(1), teacher(x).softmax(1), reduction="batchmean").backward()
            optimizer.step()
    """
    found = viewed(source, tmp_path)
    assert max(found.samples[-1].norms.values()) > 1000 * max(found.samples[0].norms.values())
    assert found.problem == ""


def test_gradients_that_are_zeroed_are_not_accumulated(tmp_path):
    source = """
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.randn(5, 3, 4):
            optimizer.zero_grad(set_to_none=False)
            model(x).square().mean().backward()
    """
    assert viewed(source, tmp_path).batches == 1


def test_the_scale_is_known_after_another_call_that_fills_no_gradient():
    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu", init_scale=1024.0)
    with gradsan.watch():
        scaler.scale(model(torch.ones(4)).sum()).backward()
        torch.autograd.grad(model(torch.ones(4)).sum(), model.bias)
        assert gradsan.grads(model).rows[0].norm == pytest.approx(5**0.5)


def test_layers_that_wait_for_their_turn_and_rare_rows_get_no_remark(tmp_path):
    source = """
        G, D = nn.Embedding(100_000, 2), nn.Linear(2, 1)
        for_g, for_d = torch.optim.SGD(G.parameters(), lr=0.1), torch.optim.SGD(D.parameters(), lr=0.1)
        for step in range(99):
            for_d.zero_grad()
            D(G(torch.tensor([1])).detach()).sum().backward()
            for_d.step()
            if step % 3 == 0:
                for_g.zero_grad()
                D(G(torch.tensor([2]))).sum().backward()
                for_g.step()
    """
    assert [viewed(source, tmp_path, steps).problem for steps in (4, 5)] == ["", ""]


def test_a_model_that_no_variable_holds_is_found_and_a_closure_counts_as_a_step(tmp_path):
    source = """
        torch.hidden_model = nn.Linear(2, 1).bfloat16()
        optimizer = torch.optim.SGD(torch.hidden_model.parameters(), lr=1e-9)
        for _ in range(3):
            optimizer.step(lambda: torch.hidden_model(torch.ones(2).bfloat16()).sum().backward())
        del torch.hidden_model
    """
    rows = viewed(source, tmp_path).rows
    assert [(row.name, row.stuck) for row in rows] == [("Linear", "the update rounds away in bfloat16")]


def test_a_target_network_is_no_problem(tmp_path):
    source = """
        model, target = nn.Linear(2, 1), nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.randn(3, 2):
            F.mse_loss(model(x), target(x).detach()).backward()
            optimizer.step()
    """
    found = viewed(source, tmp_path)
    assert found.problem == "" and [row.name for row in found if row.reason.startswith("cut at")] == ["target"]


def test_no_value_is_read_while_a_cuda_graph_is_captured(tmp_path, monkeypatch):
    source = """
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(1, 8):
            torch.is_pretending_capture = step in (3, 4)
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    """
    monkeypatch.setattr(torch, "is_pretending_capture", True, raising=False)
    monkeypatch.setattr(tensor_info, "is_capturing", lambda: torch.is_pretending_capture)
    assert "being captured" in str(gradsan.grads(nn.Linear(2, 1)))
    assert [sample.step for sample in viewed(source, tmp_path).samples] == [1, 6, 7]


def test_a_nan_is_named_and_bad_input_is_refused():
    model = nn.Linear(1, 1)
    model(torch.tensor([float("nan")])).sum().backward()
    assert [(row.norm, row.reason) for row in gradsan.grads(model)] == [(None, "NaN or infinite")]
    with pytest.raises(TypeError, match=r"nn\.Module"):
        gradsan.grads(model.weight)


def test_a_step_that_never_comes_does_not_keep_the_view_waiting(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_LONGEST_ACCUMULATION", 5)
    source = """
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(20):
            model(torch.ones(2)).backward()
    """
    assert viewed(source, tmp_path, steps=1).samples


def test_a_few_rows_of_a_large_embedding_do_not_pass_for_no_update():
    model = nn.Sequential(nn.Embedding(100_000, 2))
    model(torch.tensor([2, 5, 8])).sum().backward()  # rows that the sample of its values misses
    (row,) = gradsan.grads(model, torch.optim.SGD(model.parameters(), lr=0.1))
    assert row.update is None
