"""However short a run with a fault is, the fault is found or the run is said to be too short for it."""

import textwrap

import pytest

import forked
import gradsan
import support

SETUP = """
model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
def loss_of(squash=torch.tanh):
    return model[2](squash(model[:2](torch.randn(8, 4)))).pow(2).mean()
def update(loss, **options):
    optimizer.zero_grad(set_to_none=False)
    loss.backward(**options)
    optimizer.step()
"""
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 0.001)"
FAULTS = {
    "a clip before backward": ("ineffective-clip", "", f"{CLIP}\nupdate(loss_of())"),
    "a clip after the step": ("ineffective-clip", "", f"update(loss_of())\n{CLIP}"),
    "no zero_grad": ("step-order", "", "loss_of().backward()\noptimizer.step()"),
    "no step": ("step-order", "", "optimizer.zero_grad()\nloss_of().backward()"),
    "a late zero_grad": ("step-order", "", "loss_of().backward()\noptimizer.zero_grad()\noptimizer.step()"),
    "a rounding": ("zero-gradient", "", "update(loss_of(torch.round))"),
    "a cut term": ("cut-term", "", "update(loss_of() + model[0].weight.pow(2).sum().item())"),
    "a new head": ("untrained-parameter", "model[2] = nn.Linear(4, 1)", "update(loss_of())"),
    "a stale value": ("stale-graph", "once = model[0].weight.clone().sum()", "update(loss_of() + once)"),
    "a retained graph": ("needless-retain", "", "update(loss_of(), retain_graph=True)"),
    "a leak": ("graph-leak", "kept = []", "kept.append(loss_of())\nupdate(kept[-1])"),
    "a validation": ("wrong-mode", "", "update(loss_of())\nmodel.eval()\nwith torch.no_grad():\n    loss_of()"),
    "a frozen layer": ("frozen-but-updated", "", "update(loss_of())\nmodel[0].requires_grad_(False)"),
    "a rounded update": (
        "lost-update",
        "weight = nn.Parameter(torch.ones(64, dtype=torch.bfloat16))\n"
        "optimizer = torch.optim.SGD([weight, *model.parameters()], lr=1e-4)",
        "update(loss_of() + weight.sum())",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_shortest_run_that_is_not_too_short_has_its_finding(name, tmp_path):
    kind, before, body = FAULTS[name]
    for steps in (1, 2, 3, 4, 11, 12, 19, 20, 21, 48, 49):
        path = support.write(tmp_path, f"{SETUP}{before}\nfor step in range({steps}):\n{textwrap.indent(body, '    ')}")
        with gradsan.watch() as watch:
            assert support.execute(path)[0] is None
        if kind not in watch.too_short_for:
            break
    assert kind in [finding.kind for finding in watch.findings], steps


def test_the_report_says_so_if_the_graphs_were_gone_before_they_could_be_judged(tmp_path):
    source = """
        def main():
            kept = []
            for step in range(30):
                kept.append(loss_of())
                update(kept[-1])
        main()
    """
    _, report = forked.run(support.write(tmp_path, SETUP + textwrap.dedent(source)), cwd=tmp_path)
    assert (report["findings"], report["too_short_for"]) == ([], ["graph-leak"])
