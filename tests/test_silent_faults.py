"""When the faults that raise nothing are reported, with which figures, and when they are taken back."""

import pytest
import torch

import forked
import gradsan
import support
from gradsan._torch import saves

LOOP = """
    layer, kept = nn.Linear(50, 20), {start}
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    for step in range({steps}):
        x = torch.randn(10, 50)
        loss = layer(x).tanh().mean()
        optimizer.zero_grad()
        loss.backward({arguments})
        optimizer.step()
        {tail}
"""


def loop(tail="pass", steps=100, start="[]", arguments=""):
    return LOOP.format(tail=tail, steps=steps, start=start, arguments=arguments)


def test_a_leak_that_starts_late_is_reported_while_the_run_goes_on():
    weight, kept = torch.ones(3, requires_grad=True), []
    with gradsan.watch() as watch:
        for step in range(5000):
            loss = weight.exp().sum()
            loss.backward()
            kept += [loss] * (step >= 3000)
            if watch.findings:
                break
    assert 3040 < step < 3060
    assert watch.findings[0].names[0] == "kept"


def test_a_leak_counts_the_bytes_that_it_really_keeps(watched):
    freed = watched(loop("kept.append(loss)")).findings[0].figures
    retained = watched(loop("kept.append(loss)", arguments="retain_graph=True")).findings[0].figures
    assert (freed["nodes_per_step"], freed["bytes_per_step"]) == (4, 4)  # the loss itself
    assert retained["bytes_per_step"] == 4 * (10 * 50 + 10 * 20 + 1)


def test_a_large_pile_is_reported_at_once_if_nothing_will_train():
    model, outputs = torch.nn.Sequential(torch.nn.Linear(500, 500), torch.nn.Tanh()).eval(), []
    with gradsan.watch() as watch:
        while not watch.findings and len(outputs) < 400:
            outputs.append(model(torch.ones(200, 500)))
    assert len(outputs) < (150 if saves.CAN_PEEK else 300)  # on an older torch only the outputs are counted
    assert watch.findings[0].names[0] == "outputs"


@pytest.mark.parametrize(
    "source",
    [
        loop("kept.append(loss)", start="__import__('collections').deque(maxlen=60)"),
        loop("kept.append(loss); kept = kept[-60:]"),
        loop("kept.append(layer(x).sum().detach())"),
        loop("kept.append(other(x).sum())", start="[]; other = nn.Linear(50, 1)") + "    sum(kept).backward()",
        loop("if step == 77: loss.backward()", arguments="retain_graph=True").replace(
            "optimizer.step()", "[p.grad for p in optimizer.param_groups[0]['params']]"
        ),
    ],
    ids=["bounded deque", "trimmed list", "detached", "used in the end", "retained for a late call"],
)
def test_look_alikes(source, watched):
    outcome = watched(source)
    assert (outcome.error, outcome.kinds) == (None, [])


def test_graphs_are_no_leak_if_a_crash_comes_before_their_backward(tmp_path):
    source = """
        layer, terms = nn.Linear(2, 1), []
        for x in torch.randn(200, 2):
            terms.append(layer(x).tanh())
        assert not sys.argv[1:]
    """
    support.write(tmp_path, source, prelude="import sys\n" + support.PRELUDE)
    assert forked.run("main.py", "crash", cwd=tmp_path)[1]["findings"] == []
    assert forked.run("main.py", cwd=tmp_path)[1]["findings"][0]["names"] == ["terms"]


def test_needless_retain_gives_its_cost(watched):
    assert watched(loop(arguments="retain_graph=True")).findings[0].figures["bytes"] == 4 * (10 * 50 + 10 * 20)


WARM_UP = """
    body, head = nn.Linear(3, 4), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
    for step in range(90):
        features = body(torch.randn(2, 3))
        if step < {until}:
            features = features.detach()
        optimizer.zero_grad()
        head(features).sum().backward()
        optimizer.step()
"""


def test_a_layer_that_starts_to_train_later_is_not_untrained(watched):
    assert watched(WARM_UP.format(until=80)).kinds == []
    (finding,) = watched(WARM_UP.format(until=100)).findings
    assert (finding.names[0], finding.figures) == ("body", {"trained": 5, "total": 21})


def test_non_leaf_grad_is_found_with_warnings_off_and_leaves_them_as_they_were(tmp_path):
    source = """
        import pickle, warnings
        x = torch.ones(2, requires_grad=True) * 2
        if torch.ones(1, requires_grad=True).sum().backward() is None:
            print(x.grad)
        warnings.simplefilter("ignore")
        pickle.dumps(warnings.filters)
        y = x + 1
        y.sum().backward()
        print(y.grad)
    """
    support.write(tmp_path, source)
    done, report = forked.run("main.py", cwd=tmp_path)
    assert [finding["names"][0] for finding in report["findings"]] == ["x", "y"]
    assert done.stderr.count("UserWarning") == forked.python("main.py", cwd=tmp_path).stderr.count("UserWarning") == 1


def test_nan_is_opt_in_and_a_step_that_the_scaler_skips_is_none(watched):
    source = "torch.zeros(1, requires_grad=True).sqrt().backward()"
    assert (watched(source).kinds, watched(source, nan=True).kinds) == ([], ["nan-gradient"])
    assert support.watched(support.CASES / "autocast_scaler" / "main.py", nan=True).kinds == []


def test_a_nan_of_the_forward_pass_is_traced_to_its_op(watched, tmp_path):
    source = """
        w = torch.tensor([1.0, -2.0], requires_grad=True)
        logs = w.log()
        (logs * 2).pow(2).sum().backward()
    """
    (finding,) = watched(source, nan=True).findings
    assert finding.origin.line == support.line_of(tmp_path / "main.py", "w.log()")
    assert "the input is -2" in str(finding)


def test_threads_that_train_at_once_do_not_crash_the_search(tmp_path):
    for _ in range(3):
        done, report = forked.run(support.CASES / "threaded_backward" / "main.py", cwd=tmp_path)
        assert (done.returncode, report["notices"]) == (0, [])


def test_many_models_that_each_hold_their_last_graph_are_no_leak(watched):
    source = """
        models = [nn.utils.spectral_norm(nn.Linear(2, 2)) for _ in range(70)]
        for model in models:
            model(torch.ones(2)).sum().backward()
    """
    assert watched(source).kinds == []


def test_a_leak_behind_the_backward_call_is_found_in_the_fewest_steps_that_are_said_to_be_enough(tmp_path):
    source = """
        layer, kept = nn.Linear(2, 1), []
        for x in torch.randn(20, 2):
            layer(x).sum().backward()
            kept.append(layer(x).exp())
    """
    _, report = forked.run(support.write(tmp_path, source), cwd=tmp_path)
    assert [finding["kind"] for finding in report["findings"]] == ["graph-leak"]
