"""A run that stops learning is reported, whenever that begins, and a correct one is not."""

import textwrap
from unittest import mock

import pytest
import torch

import devices
import forked
import gradsan
import support
from gradsan.launch.suspicions import PATIENCE_SECONDS, LastingSuspicions
from gradsan.model.finding import Finding
from gradsan.observe import sampler
from gradsan.observe.graph import held_bytes, held_graphs
from gradsan.observe.heap import holders
from gradsan.observe.weights.fingerprints import Fingerprint
from gradsan.session import current

LOOP = """
body = nn.Sequential(nn.Linear(4, 8), nn.Tanh())  # body
head = nn.Linear(8, 1)
{before}
trainable = [weight for weight in (*body.parameters(), *head.parameters()) if weight.requires_grad]
optimizer = torch.optim.SGD(trainable, lr=1e-4)  # optimizer
for step in range({steps}):
    late, once = step >= {start}, step == {start}
    features = body(torch.randn(4, 4))
{inside}
    loss = (head(features) - 1).pow(2).mean()
{update}
"""
UPDATE = "optimizer.zero_grad()\nloss.backward()\noptimizer.step()"
BY_HAND = """loss.backward()
with torch.no_grad():
    for weight in trainable:
        if not late:
            weight -= 1e-3 * weight.grad  # here
        weight.grad = None"""
FAULTS = {
    "a detach": ("untrained-parameter", {"inside": "if late:\n    features = features.detach()  # here"}),
    "a detach under momentum": (
        "untrained-parameter",
        {
            "inside": "optimizer.param_groups[0].update(momentum=0.9, weight_decay=1.0)\n"
            "if late:\n    features = features.detach()  # here",
            "update": UPDATE.replace("zero_grad()", "zero_grad(set_to_none=False)"),
        },
    ),
    "a new head": ("untrained-parameter", {"inside": "if once:\n    head = nn.Linear(8, 1)  # here"}),
    "no step": (
        "step-order",
        {"update": "optimizer.zero_grad()\nloss.backward()\nif not late:\n    optimizer.step()  # here"},
    ),
    "no update by hand": ("step-order", {"inside": "optimizer = None", "update": BY_HAND}),
    "no zero_grad": (
        "step-order",
        {"update": "if not late:\n    optimizer.zero_grad()\nloss.backward()\noptimizer.step()  # here"},
    ),
    "a logarithm": ("nan-gradient", {"inside": "features = (features + (-2 if late else 2)).log()  # here"}),
}


@pytest.fixture(autouse=True)
def brief_trace(monkeypatch):
    monkeypatch.setattr(sampler, "TRACE_ALLOWANCE", 0)


def loop(start=0, steps=60, before="", inside="", update=UPDATE):
    inside, update = textwrap.indent(inside, " " * 4), textwrap.indent(update, " " * 4)
    return LOOP.format(start=start, steps=steps, before=before, inside=inside, update=update)


@pytest.mark.parametrize("start", [50, 1310])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_that_lasts_is_found_within_500_steps(name, start, watched, line):
    kind, parts = FAULTS[name]
    (finding,) = watched(loop(start, start + 500, **parts)).findings
    assert (finding.kind, finding.origin.line) == (kind, line("# here"))


@pytest.mark.parametrize("name", ["a detach", "a new head", "no step", "no zero_grad"])
def test_it_is_found_without_waiting_for_a_device(name, watched, line):
    kind, parts = FAULTS[name]
    with devices.late_answers():
        (finding,) = watched(loop(400, 900, **parts)).findings
    assert (finding.kind, finding.origin.line) == (kind, line("# here"))


def test_the_audit_of_a_correct_run_never_waits(watched):
    with devices.late_answers() as waits:
        assert watched(loop(steps=500)).findings == []
    assert waits == []


@pytest.mark.parametrize(
    "parts",
    [
        {"before": "body.requires_grad_(False)", "inside": "if once:\n    body.requires_grad_()"},
        {"inside": "if once:\n    optimizer = torch.optim.SGD(head.parameters(), lr=1e-4)"},
    ],
    ids=["unfrozen", "left out of a new optimizer"],
)
def test_a_part_that_no_optimizer_holds_any_more_or_yet(parts, watched, line):
    (finding,) = watched(loop(300, 800, **parts)).findings
    assert (finding.kind, finding.names[0], finding.origin.line) == ("untrained-parameter", "body", line("# body"))


TRAIN = """
def make():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
def train(steps=30):
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 4)).pow(2).mean().backward()
        optimizer.step()
model = make()
optimizer = torch.optim.Adam(model.parameters())  # optimizer
"""


@pytest.mark.parametrize(
    "rest",
    [
        "train()\nmodel = make()\ntrain()",
        "train()\nmodel.load_state_dict(make().state_dict(), assign=True)\ntrain()",
        "train(1)\nstate = optimizer.state_dict()\noptimizer = torch.optim.Adam(model.parameters())\n"
        "model.load_state_dict(make().state_dict(), assign=True)\noptimizer.load_state_dict(state)\ntrain()",
    ],
    ids=["a new model", "weights that are assigned", "a resumed optimizer"],
)
def test_earlier_training_does_not_hide_an_optimizer_of_other_weights(rest, watched):
    (finding,) = watched(TRAIN + rest).findings
    assert (finding.kind, finding.names[0]) == ("untrained-parameter", "model")
    assert "holds other tensors" in finding.message
    assert finding.figures == {"trained": 0, "total": 49}


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("model.requires_grad_(False).register_forward_hook(lambda m, i, out: out.requires_grad_())", "requires grad"),
        ("optimizer.param_groups[0]['lr'] = 0.0", "learning rate"),
        ("model.register_forward_hook(lambda m, i, out: (out - 9).relu())", "leave its weights as they are"),
    ],
    ids=["frozen", "no rate", "a dead unit"],
)
@pytest.mark.parametrize("steps", [5, 60])
def test_a_run_that_learns_nothing_is_reported_without_a_cause(rest, words, steps, watched):
    (finding,) = watched(f"{TRAIN}{rest}\ntrain({steps})\nprint(optimizer)").findings
    assert finding.kind == "untrained-parameter"
    assert words in finding.message


@pytest.mark.parametrize(
    "parts",
    [
        {"inside": "optimizer.param_groups[0]['lr'] = 1e-3 if late else 0.0"},
        {"inside": "optimizer.param_groups[0]['lr'] = 0.0 if late else 1e-3"},
        {"inside": "if once:\n    body.requires_grad_(False)"},
        {"inside": "if late:\n    with torch.no_grad():\n        features = body(torch.randn(4, 4))"},
        {"inside": "if not late:\n    features = features.detach()"},
        {"update": "loss.backward()\nif step % 150 == 149:\n    optimizer.step()\n    optimizer.zero_grad()"},
        {
            "update": "if step % 9 == 0:\n    loss = loss * torch.nan\n"
            + UPDATE.replace("optimizer.step()", "")
            + "if loss.isfinite():\n    optimizer.step()"
        },
        {
            "inside": "if step == 0:\n    optimizer.register_step_post_hook(lambda own, *given: own.zero_grad())",
            "update": "loss.backward()\noptimizer.step()",
        },
    ],
    ids=[
        "a rate from zero",
        "a rate to zero",
        "frozen later",
        "no_grad later",
        "a part that starts late",
        "long accumulation",
        "bad batches that are skipped",
        "cleared by a hook of the step",
    ],
)
def test_weights_may_stand_still_on_purpose(parts, watched):
    assert watched(loop(300, 840, **parts)).findings == []


def test_a_suspicion_is_withdrawn_however_late(watched):
    assert watched(loop(3300, 3700, inside="if not late:\n    features = features.detach()")).findings == []


def test_an_encoder_of_an_earlier_phase_may_be_left_as_it_is(watched):
    rest = """
train()
encoder, head = model, nn.Linear(1, 1)
model, optimizer = nn.Sequential(encoder, head), torch.optim.Adam(head.parameters())
train(60)
"""
    assert watched(TRAIN + rest).findings == []


def test_a_search_that_runs_out_of_time_keeps_its_finding(watched, monkeypatch):
    monkeypatch.setattr(holders, "FULL", holders.Limits(1, 0.0, 1))
    (finding,) = watched(TRAIN + "model.append(nn.Linear(1, 1))\ntrain()").findings
    assert finding.kind == "untrained-parameter"
    assert finding.names[0].startswith("Sequential")


def test_a_scaler_that_skips_every_step_is_reported_with_the_op(watched, line):
    update = "optimizer.zero_grad()\nscaler.scale(loss).backward()\nscaler.step(optimizer)\nscaler.update()"
    before = "scaler = torch.amp.GradScaler('cpu', init_scale=2.0**127)"
    inside = FAULTS["a logarithm"][1]["inside"]
    assert watched(loop(999, 300, before, inside, update)).findings == []
    (finding,) = watched(loop(200, 500, before, inside, update)).findings
    assert (finding.kind, finding.origin.line, finding.step) == ("nan-gradient", line("# here"), 201)
    assert "GradScaler" in finding.why


@pytest.mark.parametrize(
    "inside",
    [
        "features = features + (features * (not late)).abs().sqrt()",
        "features = (features + (late and torch.nan)).exp()",
    ],
    ids=["made in backward", "only received"],
)
def test_where_the_graph_does_not_prove_the_op_the_command_is_given(inside, watched):
    (finding,) = watched(loop(300, 330, inside=inside)).findings
    assert finding.kind == "nan-gradient"
    assert finding.step in (301, 302)
    assert "gradsan run --nan" in finding.fixes[0].summary


@pytest.mark.parametrize(
    ("loss", "advice"),
    [
        ("(x.abs() * 0).sqrt().sum()", "x + 1e-12"),
        ("(x + 1e-12).sqrt().sum()", "negative"),
        ("torch.where(x > 0, x.sqrt(), 0).sum()", "Move the mask"),
    ],
)
def test_the_advice_fits_the_values(loss, advice, watched):
    (finding,) = watched(f"x = torch.tensor([1.0, -1.0], requires_grad=True)\n{loss}.backward()", nan=True).findings
    assert advice in finding.fixes[0].summary


def test_the_closing_lines_say_what_was_seen(tmp_path):
    before = "body[0].bias.requires_grad_(False)\nhead.spare = nn.Linear(1, 1)"
    support.write(
        tmp_path, loop(200, 600, before, "optimizer.param_groups[0]['lr'] = 0.0 if late else 0.01") + "del optimizer"
    )
    done, report = support.run("--html", "page.html", "main.py", cwd=tmp_path)
    counts = {key: report["weights"][key] for key in ("trained", "stopped", "frozen", "idle", "updates")}
    assert counts == {"trained": 3, "stopped": 3, "frozen": 1, "idle": 2, "updates": 600}
    sentence = "3 weights trained (3 of them no longer moving), 1 frozen and 2 idle, over 600 updates"
    for shown in (done.stderr, (tmp_path / "page.html").read_text()):
        assert sentence in shown
        assert "weight has changed since step" in shown


def test_compiled_code_is_audited_and_eager_names_the_op(tmp_path, line):
    before = "@torch.compile(backend='aot_eager')\ndef shifted(x, by):\n    return (x + by).log()  # here"
    support.write(tmp_path, loop(20, 40, before, "features = shifted(features, torch.tensor(-2.0 if late else 2.0))"))
    done, report = forked.run("main.py", cwd=tmp_path)
    assert [(one["kind"], one["step"]) for one in report["findings"]] == [("nan-gradient", 21)]
    assert report["compiled"]
    assert "--eager" in done.stderr
    _, report = support.run("--eager", "main.py", cwd=tmp_path)
    assert (report["findings"][0]["origin"]["line"], report["compiled"]) == (line("# here"), False)


@pytest.mark.parametrize("is_built_first", [True, False])
def test_an_optimizer_must_be_built_after_sharding(is_built_first, watched, one_rank):
    sharding = pytest.importorskip("torch.distributed.fsdp")
    if not hasattr(sharding, "fully_shard"):
        pytest.skip("this torch has no FSDP2")
    rest = "from torch.distributed import fsdp, init_device_mesh\n"
    rest += "fsdp.fully_shard(model, mesh=init_device_mesh('cpu', (1,)))\n"
    if not is_built_first:
        rest += "optimizer = torch.optim.Adam(model.parameters())\n"
    found = watched(f"{TRAIN}{rest}train()").findings
    assert [one.kind for one in found] == (["untrained-parameter"] if is_built_first else [])


def test_a_suspicion_that_lasts_is_mentioned_and_so_is_its_end():
    lasting, finding = LastingSuspicions(), Finding("step-order", "`optimizer` never steps")
    assert lasting.news([finding], [], 0) == []
    assert lasting.news([finding], [], PATIENCE_SECONDS)[0].startswith("so far, `optimizer` never steps")
    assert lasting.news([finding], [], 2 * PATIENCE_SECONDS) == []
    assert lasting.news([], [], 3 * PATIENCE_SECONDS) == ["later steps have disproved that `optimizer` never steps"]


def test_weights_that_two_losses_train_by_hand_are_all_counted(tmp_path):
    source = """
    def main():
        layers = [nn.Linear(2, 1), nn.Linear(2, 1)]
        for step in range(20):
            layers[0](torch.randn(2)).pow(2).sum().backward()
            layers[1](torch.randn(2)).pow(2).sum().backward()
            for weight in nn.ModuleList(layers).parameters():
                weight.data -= 0.1 * weight.grad
                weight.grad = None
    main()
    """
    support.write(tmp_path, source)
    done, report = support.run("main.py", cwd=tmp_path)
    assert report["findings"] == []
    assert "4 weights trained, 0 frozen and 0 idle, over 20 steps" in done.stderr


def test_a_parameter_that_only_some_steps_use_is_judged_too(watched, line):
    before = "head.blank = nn.Parameter(torch.zeros(8))  # here"
    source = loop(before=before, inside="if step % 5 == 1:\n    features = features + head.blank")
    (finding,) = watched(source.replace("*head.parameters()", "head.weight, head.bias")).findings
    assert (finding.kind, finding.origin.line) == ("untrained-parameter", line("# here"))


@pytest.mark.parametrize("is_restored", [True, False])
def test_weights_that_are_restored_after_a_nan_are_no_fault(is_restored, watched):
    inside = "if once:\n    head.weight.data.fill_(torch.nan)\n"
    inside += f"if step == 320 and {is_restored}:\n    nn.ModuleList([body, head]).load_state_dict(saved)\n"
    inside += "features = body(torch.randn(4, 4))"
    before = "import copy\nsaved = copy.deepcopy(nn.ModuleList([body, head]).state_dict())"
    found = watched(loop(300, 340, before, inside) + "del optimizer").kinds
    assert found == ([] if is_restored else ["nan-gradient"])


def test_a_nan_that_follows_from_another_finding_is_not_one_more(watched):
    source = loop(steps=200, inside="optimizer.param_groups[0]['lr'] = 2.0", update="loss.backward()\noptimizer.step()")
    outcome = watched(source + "print(loss.item())")
    assert (outcome.kinds, outcome.printed) == (["step-order"], "nan\n")


def test_opposite_moves_of_two_values_do_not_cancel():
    weight = torch.tensor([1.25, 1.75])
    assert Fingerprint(weight).changed(weight + torch.tensor([0.125, -0.125])).value


@pytest.mark.parametrize(
    ("update", "kinds"),
    [
        ("loss.backward", ["step-order"]),
        ("if late:\n    loss.backward()", []),
        ("head.bias.grad = torch.ones(1)", []),
        ("head.bias.data += 0.1 * late", []),
    ],
    ids=["not called", "called later", "gradients that are set", "training without gradients"],
)
def test_steps_without_any_backward_call(update, kinds, watched):
    assert watched(loop(20, 60, update=f"optimizer.zero_grad()\n{update}\noptimizer.step()")).kinds == kinds


def test_a_cast_at_the_end_is_no_training():
    layer = torch.nn.Linear(2, 1)
    with gradsan.watch() as watch:
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
        for x in torch.randn(30, 2):
            optimizer.zero_grad()
            layer(x).sum().backward()
            optimizer.step()
        layer.half()
    assert [finding.kind for finding in watch.findings] == ["untrained-parameter"]


def test_weights_that_are_put_back_after_each_step_have_moved(watched):
    update = f"saved = head.weight.clone()\n{UPDATE}\nhead.weight.data.copy_(saved)"
    before = "body.requires_grad_(False)\nhead.bias.requires_grad_(False)"
    assert watched(loop(before=before, update=update)).findings == []


def test_a_rate_that_is_zero_for_most_of_the_run(watched):
    (finding,) = watched(loop(10, 600, inside="optimizer.param_groups[0]['lr'] = 0.0 if late else 1e-3")).findings
    assert "learning rate" in finding.message


def test_an_update_by_hand_that_only_rebinds_its_variable(watched, line):
    update = BY_HAND.replace("weight -= ", "weight = weight - ")
    findings = watched(loop(99, inside="optimizer = None", update=update)).findings
    assert [(one.kind, one.origin.line) for one in findings] == [("untrained-parameter", line("# here"))]


def test_a_schedule_may_end_at_zero_under_accumulation(watched):
    inside = "optimizer.param_groups[0]['lr'] = 0.0 if late else 1e-3"
    update = "loss.backward()\nif step % 16 == 7:\n    optimizer.step()\n    optimizer.zero_grad()"
    assert watched(loop(600, 1500, inside=inside, update=update)).findings == []


def test_the_ledger_tells_what_was_done_to_a_gradient():
    weight, spare = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    with gradsan.watch():
        ledger = current.session().history.ledger
        optimizer, scaler = torch.optim.SGD([weight, spare], lr=0.1), torch.amp.GradScaler("cpu")
        weight.sum().backward()
        optimizer.zero_grad()
        scaler.scale(weight.sum()).backward()
        torch.nn.utils.clip_grad_norm_([weight], 1.0)
        scaler.step(optimizer)
    entries = ("cleared", "filled", "scaled", "clipped", "applied", "inspected", "replaced")
    assert [ledger.last(entry, [id(weight)]) for entry in entries] == [1, 2, 2, 2, 2, 0, 0]
    assert [ledger.last(entry, [id(spare)]) for entry in entries] == [1, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("size", [6, 6000])
def test_a_fingerprint_follows_the_values_and_not_their_layout(size, dtype):
    weight = torch.randn(size, 3).to(dtype)[1:].t()
    before = Fingerprint(weight)
    assert not before.changed(weight.contiguous()).value
    for value in (torch.inf, -torch.inf, torch.nan):
        weight[2, -1] = value
        assert before.changed(weight).value
        assert not Fingerprint(weight).is_surely_finite


WIDE = """
layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(300))
optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
for step in range(30):
    x = torch.randn(2, 2)
    loss = torch.stack([layer(x) for layer in layers]).nan_to_num().pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    {after}
"""


@pytest.mark.parametrize(
    ("after", "kinds"), [("", []), ("layers[150].bias.data[1] = torch.nan if step > 4 else step", ["nan-gradient"])]
)
def test_one_weight_among_many_is_found(after, kinds, watched):
    findings = watched(WIDE.format(after=after)).findings
    assert [finding.kind for finding in findings] == kinds
    assert all("layers[150]" in finding.names for finding in findings)


LEAK = """
layers, kept = nn.ModuleList(nn.Linear(2, 2) for _ in range(20)), []
optimizer = torch.optim.SGD(layers.parameters(), lr=0.01)
for step in range(60):
    x = torch.randn(64, 2)
    loss = torch.stack([layer(x) for layer in layers]).pow(2).mean()
    optimizer.zero_grad()
    {backward}
    optimizer.step()
    kept.append({stored})
"""


@pytest.mark.parametrize("stored", ["loss", "loss * 2", "(loss, loss + 1)"])
@pytest.mark.parametrize("backward", ["loss.backward()", "loss.backward(retain_graph=True)"])
def test_a_leak_is_told_alike_from_a_sample_of_its_steps(backward, stored, watched, monkeypatch):
    def leak():
        findings = watched(LEAK.format(backward=backward, stored=stored)).findings
        return next(finding for finding in findings if finding.kind == "graph-leak")

    whole = leak()
    monkeypatch.setattr(held_graphs, "_NODES_OF_LARGE_STEP", 10)
    estimate = mock.Mock(wraps=held_bytes._estimate)
    monkeypatch.setattr(held_bytes, "_estimate", estimate)
    sampled = leak()
    assert estimate.called
    assert (sampled.message, sampled.origin.line) == (whole.message, whole.origin.line)
    exact_bytes = whole.figures.pop("bytes_per_step")
    assert sampled.figures.pop("bytes_per_step") == pytest.approx(exact_bytes, rel=0.02, abs=16)
    assert (sampled.figures, sampled.growth) == (whole.figures, whole.growth)
    assert [box.nodes for box in sampled.picture.boxes] == [box.nodes for box in whole.picture.boxes]
