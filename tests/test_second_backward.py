"""Names and fixes for "backward through the graph a second time", on programs written to mislead."""

import pytest
import torch

import gradsan
import support

SETUP = """
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    def train(loss):
        opt.zero_grad()
        loss.backward()
        opt.step()
"""
HOLDERS = {
    "previous": ("previous = torch.zeros(3)", "previous"),
    "net.memory": ("net.register_buffer('memory', torch.zeros(3))", "net.memory"),
    "box['a']": ("box = {'a': torch.zeros(3), 'n': 1}", "box['a']"),
    "nest": ("nest = [[torch.zeros(3)]]", "nest[0][0]"),
    "slots.value": (
        "class Slots: __slots__ = ('value',)\n    slots = Slots(); slots.value = torch.zeros(3)",
        "slots.value",
    ),
    "Shared.value": ("class Shared: value = torch.zeros(3)", "Shared.value"),
    "other.value": ("import other", "other.value"),
}


@pytest.mark.parametrize("after_backward", [False, True])
@pytest.mark.parametrize("name", HOLDERS)
def test_a_carried_value_is_named_wherever_it_is_held(name, after_backward, watched, tmp_path):
    support.write(tmp_path, "value = torch.zeros(3)", "other.py")
    setup, place = HOLDERS[name]
    lines = [f"{place} = out", "train(loss)"][:: -1 if after_backward else 1]
    (finding,) = watched(f"""{SETUP}
    {setup}
    for x in torch.randn(4, 3):
        out = net(x)
        loss = (out - {place}).pow(2).sum()
        {lines[0]}
        {lines[1]}
    """).findings
    assert (finding.kind, finding.names[0], finding.fixes[0].kind) == ("carried-state", name, "detach")
    assert finding.origin.line == support.line_of(tmp_path / "main.py", "out = net(x)")
    assert f"+ {place} = out.detach()" in finding.fixes[0].patches[0].preview


PROGRAMS = {
    "running statistic made after the backward": (
        """
    mean = torch.zeros(3)
    for x in torch.randn(4, 3):
        out = net(x)
        train((out - mean).pow(2).sum())
        mean = 0.9 * mean + 0.1 * out
    """,
        ("carried-state", "mean", "detach"),
    ),
    "sum of losses that is never reset": (
        """
    total = 0
    for x in torch.randn(4, 3):
        total = total + net(x).sum()
        train(total)
    """,
        ("carried-state", "total", "reset"),
    ),
    "state that starts as None": (
        """
    h = None
    for x in torch.randn(4, 3):
        if h is None:
            h = net(x)
        else:
            h = net(x + h)
        train(h.sum())
    """,
        ("carried-state", "h", "detach"),
    ),
    "forward outside the loop": (
        """
    loss = net(torch.ones(3)).sum()
    for _ in range(3):
        train(loss)
    """,
        ("computed-once", "loss", "recompute"),
    ),
    "snapshot used as a target": (
        """
    x = torch.ones(3)
    before = net(x)
    for _ in range(3):
        train(F.mse_loss(net(x + 1), before))
    """,
        ("computed-once", "before", "detach"),
    ),
    "fixed features with updates by hand": (
        """
    w = torch.zeros(3, requires_grad=True)
    features = net(torch.ones(3))
    for _ in range(3):
        (features @ w).backward()
        w.data -= w.grad
    """,
        ("computed-once", "features", "detach"),
    ),
    "rows of a Jacobian": (
        """
    y = net(torch.ones(3))
    for i in range(3):
        y[i].backward()
    """,
        ("shared-graph", "y", "retain"),
    ),
    "list of losses": (
        """
    for x in torch.randn(2, 3):
        y = net(x)
        losses = [y.sum(), y.pow(2).sum()]
        for loss in losses:
            loss.backward()
        opt.step()
    """,
        ("shared-graph", "y", "sum"),
    ),
    "advantage that is not detached": (
        """
    actor = nn.Linear(3, 1)
    actor_opt = torch.optim.SGD(actor.parameters(), lr=0.1)
    x = torch.ones(3)
    advantage = 1 - net(x).sum()
    train(advantage.pow(2))
    (actor(x) * advantage).sum().backward()
    """,
        ("shared-graph", "advantage", "detach"),
    ),
    "gradient that makes adversarial data": (
        """
    x = torch.ones(3, requires_grad=True)
    clean = net(x).sum()
    (slope,) = torch.autograd.grad(clean, x)
    train(clean + net(x + 0.1 * slope / slope.norm()).sum())
    """,
        ("shared-graph", "clean", "retain"),
    ),
    "two derivatives for a residual": (
        """
    x, t = torch.ones(3, requires_grad=True), torch.ones(3, requires_grad=True)
    u = net(x * t).sum()
    u_t = torch.autograd.grad(u, t)[0]
    u_x = torch.autograd.grad(u, x)[0]
    (u_t + u_x).pow(2).sum().backward()
    """,
        ("shared-graph", "u", "create-graph"),
    ),
    "sharing that starts late, between two close looks": (
        """
    for step in range(60):
        y = net(torch.ones(3))
        z = net(torch.ones(3))
        y.sum().backward()
        (y if step == 41 else z).mean().backward()
        opt.step()
    """,
        ("shared-graph", "y", "sum"),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_kind_name_and_fix(name, watched):
    source, expected = PROGRAMS[name]
    first = watched(SETUP + source).findings[0]
    assert (first.kind, first.names[0], first.fixes[0].kind) == expected


@pytest.mark.parametrize(
    ("case", "kind", "name"),
    [
        ("passenger_forecast", "carried-state", "self.hidden_cell"),
        ("handmade_cell", "carried-state", "h"),
        ("kernel_autoencoder", "computed-once", "reg_loss"),
        ("two_outputs", "shared-graph", "weighted"),
        ("ring_gan", "shared-graph", "fake"),
    ],
)
def test_diagnose_with_nothing_watching(case, kind, name):
    error, _ = support.execute(support.CASES / case / "main.py")
    (finding,) = gradsan.diagnose(error)
    assert (finding.kind, finding.names[0]) == (kind, name)
    assert "inferred from the source" in str(finding)


def test_diagnose_other_input(watched):
    assert gradsan.diagnose(ValueError("x")) == gradsan.diagnose(RuntimeError("x")) == []
    with pytest.raises(TypeError, match="takes the exception"):
        gradsan.diagnose("Trying to backward")
    outcome = watched(support.CARRIED)
    assert gradsan.diagnose(outcome.error) == outcome.findings


def test_watch_ignores_and_checks_kinds():
    with pytest.raises(ValueError, match="did you mean shared-graph"):
        gradsan.watch(ignore=["shared"])
    with pytest.raises(RuntimeError) as caught, gradsan.watch(ignore=["shared-graph"]) as watch:
        y = torch.ones(1, requires_grad=True).exp()
        y.backward()
        y.backward()
    assert watch.findings == [] and not hasattr(caught.value, "__notes__")


def test_the_search_runs_none_of_the_users_code(watched):
    outcome = watched(
        """
    class Touchy:
        def __getattribute__(self, name): print("attribute", name)
        def __repr__(self): print("repr")
        def __len__(self): print("len")
        def __eq__(self, other): print("eq")
        def __hash__(self): return 1
        @property
        def __dict__(self): print("dict")
    class Rows(list):
        def __iter__(self): print("iter")
        def __len__(self): print("len")
    touchy, rows, keyed = Touchy(), Rows([torch.ones(1)]), {Touchy(): torch.ones(1)}
    numbers, squares = iter([1, 2]), (n * n for n in (3, 4))
    y = torch.ones(1, requires_grad=True).exp()
    y.backward()
    try:
        y.backward()
    except RuntimeError:
        print(next(numbers), next(squares))
    """
    )
    assert (outcome.kinds, outcome.printed) == (["shared-graph"], "1 9\n")


EXITS = """
    blocks, head = [nn.Linear(2, 2) for _ in range(3)], nn.Linear(2, 1)
    optimizer = torch.optim.SGD(nn.ModuleList([*blocks, head]).parameters(), lr=0.1)
    for h in torch.randn(4, 1, 2):
        for block in {}:
            h = block(h).tanh()
            head(h).pow(2).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(("blocks", "kind"), [("blocks", "shared-graph"), ("blocks[:1] * 3", "carried-state")])
def test_a_loop_over_layers_is_not_one_over_time(blocks, kind, watched):
    assert watched(EXITS.format(blocks)).kinds == [kind]


PEERS = """
    nets = [nn.Linear(2, 2) for _ in range(2)]
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.1) for net in nets]
    for x in torch.randn(4, 1, 2):
        outputs = [net(x).tanh() for net in nets]
        for i in range(2):
            (outputs[i] - outputs[1 - i]).pow(2).sum().backward()
            optimizers[i].step()
"""


def test_a_loop_over_networks_is_not_one_over_steps(watched):
    (finding,) = watched(PEERS).findings
    assert (finding.kind, finding.fixes[0].kind) == ("shared-graph", "detach")


@pytest.mark.parametrize(
    ("use", "kind"),
    [
        ("for _ in range(3): train((a * b).sum())", "computed-once"),
        ("(a * b).sum().backward()\n    (a + b).sum().backward()", "shared-graph"),
    ],
)
def test_every_reused_variable_is_named(use, kind, watched):
    (finding,) = watched(f"""{SETUP}
    a = net(torch.randn(3))
    b = net(torch.randn(3))
    {use}
    """).findings
    first, second = ("a", "b") if finding.names[0] == "a" else ("b", "a")
    assert (finding.kind, finding.names[0]) == (kind, first)
    assert f"The same goes for `{second}`." in finding.notes
