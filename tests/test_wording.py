"""What a report says about a crash, a name and a fix, and how SARIF carries it."""

import json
from functools import partial

import pytest
from torch import nn

import forked
import support
from gradsan.kinds import registry
from gradsan.model.finding import KINDS, Crash, Finding, Report
from gradsan.model.site import Site
from gradsan.observe.heap import holders
from gradsan.report import page, sarif


def test_a_long_message_is_marked_as_cut_and_shown_once(tmp_path):
    support.write(tmp_path, "raise ValueError('first ' + 'long ' * 300)")
    _, report = forked.run("--html", "page.html", "main.py", cwd=tmp_path)
    assert report["crash"]["error"].endswith(" [...]")
    assert (tmp_path / "page.html").read_text("utf-8").count("ValueError: first") == 1


def test_the_message_of_a_diagnosed_crash_is_still_shown():
    report = Report([], processes=1, exit_status=1, crash=Crash("ValueError: first", diagnosed=True))
    assert page.report_page(report).count("ValueError: first") == 1


@pytest.mark.parametrize("alias", [lambda inner: inner.forward, lambda inner: partial(print, inner)])
def test_a_module_is_named_by_its_path_and_not_through_a_method(alias):
    inner = nn.Linear(1, 1)
    model = nn.Sequential(nn.Sequential(nn.Sequential(nn.Sequential(inner))))
    model.shortcut = alias(inner)
    for root, expected in [(model, "model[0][0][0][0]"), (inner.forward, "model.__self__")]:
        heap = holders.search([], holders.QUESTION, extra=[holders.Link(root, "variable", "model")])
        assert str(heap.holder(heap.visited[id(inner)])) == expected


def test_the_advice_on_too_few_gradients_does_not_say_that_all_are_none(watched):
    source = """
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, factor, unused=0):
                return x * factor
            @staticmethod
            def backward(ctx, grad):
                return grad
        Scale.apply(torch.ones(1, requires_grad=True), 2).backward()
    """
    (finding,) = watched(source).findings
    assert finding.fixes[0].summary.startswith("Return 2 values, one for each argument of forward: `x` and `factor`.")


def sarif_of(findings, **fields):
    return json.loads(sarif.to_sarif(Report(findings, processes=1, **fields), registry.manual))


def test_every_sarif_rule_is_described():
    log = sarif_of([Finding(kind, "message") for kind in [*KINDS, "from-a-plug-in"]])
    rules = log["runs"][0]["tool"]["driver"]["rules"]
    assert log["$schema"].endswith("sarif-schema-2.1.0.json") and len(rules) == len(KINDS) + 1
    for rule in rules:
        assert 0 < len(rule["shortDescription"]["text"]) <= len(rule["fullDescription"]["text"]) <= 1024
        assert rule["help"]["text"].startswith(rule["id"])
    assert "cannot be loaded" not in str(rules)


@pytest.mark.parametrize(
    ("fields", "uri"),
    [
        ({"command": ["python", "train.py"]}, "train.py"),
        ({"command": ["python", "-m", "train"], "crash": Crash("error", Site("loop.py", 3))}, "loop.py"),
        ({"command": ["python", "-m", "train"]}, "."),
    ],
)
def test_a_sarif_result_without_a_line_still_has_a_location(fields, uri):
    (result,) = sarif_of([Finding("graph-leak", "it leaks")], **fields)["runs"][0]["results"]
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == uri
    assert result["message"]["text"] == "it leaks. Its line is not known."


def test_sarif_messages_have_no_escaped_brackets_and_no_links():
    finding = Finding("graph-leak", r"`a[0]` in C:\b and `layers[0](x)` {1}", origin=Site("a.py", 1))
    (result,) = sarif_of([finding])["runs"][0]["results"]
    assert result["message"]["text"] == r"`a[0]` in C:\b and `layers[0] (x)` {{1}}."
