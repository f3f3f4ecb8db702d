"""Pictures and texts stay small, however large the program is."""

import json
import random
import re
import textwrap
from itertools import pairwise

import pytest
import spies
import torch
from torch import nn

import gradsan
from gradsan.launch import reporter
from gradsan.model.finding import Finding, Report
from gradsan.model.gradients import Gradients, Layer, Sample
from gradsan.model.memory import Memory, Row
from gradsan.model.picture import Box, Picture
from gradsan.report import dot, page, plots, sarif, tables
from gradsan.report.pictures import groups, overview


def boxes_in(picture):
    return [inner for box in picture.boxes for inner in [box, *(boxes_in(box.inside) if box.inside else ())]]


def wander(value, length):
    """A chain of ops that never repeats itself."""
    for op in random.Random(0).choices([torch.sin, torch.cos, torch.tanh, torch.atan], k=length):
        value = op(value)
    return value


@pytest.fixture
def x():
    return torch.ones(2, requires_grad=True)


LINES = "".join(f"    y = y.{op}()\n" for op in random.Random(0).choices(["sin", "cos", "tanh", "atan"], k=40))
SETUP = f"""
first, second = nn.Linear(2, 2), nn.Linear(2, 1)
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
def deep(y):
{LINES}    return y
def train(loss_of):
    for x in torch.randn(9, 3, 2):
        optimizer.zero_grad()
        loss_of(x).backward()
        optimizer.step()
"""
FAULTS = {
    "a long path to a freed node": "y = first(torch.ones(2))\ny.sum().backward()\ndeep(y).sum().backward()",
    "a long path to a cut": "train(lambda x: second(x).sum() + deep(first(x)).sum().item())",
    "a large graph beside a cut": "train(lambda x: deep(second(x)).sum() + first(x).exp().sum().item())",
    "a cut value that many ops take": """
        def loss_of(x):
            penalty, loss = first(x).exp().sum().item(), second(x).sum()
            for _ in range(40):
                loss = loss + penalty
            return loss
        train(loss_of)
    """,
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_picture_of_a_fault_has_few_boxes_and_arrows(name, watched):
    picture = watched(SETUP + textwrap.dedent(FAULTS[name])).findings[0].picture
    assert len(picture.boxes) < 25 and len(picture.arrows) < 30


def test_a_large_box_of_a_finding_unfolds_but_not_to_the_last_node(watched):
    source = "y = first(torch.ones(2))\nfor _ in range(30): y = deep(y)\ny.sum().backward()\ny.mean().backward()"
    picture = watched(SETUP + source).findings[0].picture
    largest = max(picture.boxes, key=lambda box: box.nodes)
    assert 1 < len(largest.inside.boxes) < 50
    assert len(boxes_in(picture)) < 500


def test_a_huge_drawing_does_not_unfold_to_the_last_node(x, monkeypatch):
    monkeypatch.setattr(overview, "_ROOM_INSIDE", 100)
    assert len(boxes_in(gradsan.draw(wander(x, 1500))._picture)) < 1000


def test_a_long_chain_is_folded_and_its_saves_are_counted(x):
    boxes = gradsan.draw(wander(x, 600))._picture.boxes
    largest = max(boxes, key=lambda box: box.nodes)
    assert len(boxes) < 30
    assert len(largest.saves) < 20 and re.fullmatch(r"and those of \d+ more nodes", largest.saves[-1])


def test_many_outputs_that_share_parts_in_many_ways_get_few_boxes(x):
    parts = [x.sin().cos() for _ in range(60)]
    outputs = [(part * after).exp().sum() for part, after in pairwise(parts)]
    assert len(gradsan.draw(*outputs)._picture.boxes) < 50


def test_the_many_inputs_of_a_box_become_one(x):
    class Joining(nn.Linear):
        def forward(self, parts):
            return super().forward(torch.stack(parts)).tanh()

    model = nn.Sequential(Joining(2, 2))
    with gradsan.watch():
        loss = model([x.sin() for _ in range(40)]).sum()
    assert "40 inputs" in [box.title for box in boxes_in(gradsan.draw(loss, model=model)._picture)]


def test_a_node_with_very_many_saves_gets_a_short_line(x):
    class Hoarding(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(*(x + number for number in range(100)))
            return x.clone()

    (saves,) = [box.saves for box in gradsan.draw(Hoarding.apply(x))._picture.boxes if box.saves]
    assert len(saves[0]) < 500


class Symbols(list):
    """Counts how many items are read."""

    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found


NEVER_REPEATING = {
    "two ops in a random order": random.Random(0).choices([0, 1], k=3000),
    "a very long block, each time with another end": [op for end in range(4) for op in [*range(2100), -1 - end]],
}


@pytest.mark.parametrize("name", NEVER_REPEATING)
def test_the_search_for_repeats_is_not_quadratic(name, monkeypatch):
    symbols = Symbols(NEVER_REPEATING[name])
    monkeypatch.setattr(groups, "_as_symbols", lambda *given: symbols)
    groups.repeats([groups.Group([]) for _ in symbols], len)
    assert symbols.reads < 1000 * len(symbols)


@pytest.mark.parametrize(("narrow", "points"), [(False, 400), (True, 195)], ids=["on a screen", "half of a phone"])
def test_a_long_name_is_broken_to_fit(narrow, points):
    name = "model.encoder.layers.11.cross_attention.output.projection.adapter.weight"
    svg = dot.to_svg(Picture([Box(name)]), narrow=narrow)
    assert int(re.search(r'width="(\d+)pt"', svg)[1]) < points
    assert "weight" in svg


def test_a_stored_picture_that_is_too_large_to_lay_out_is_left_off_the_page():
    finding = Finding("cut-term", "a term is cut", picture=Picture([Box("layer") for _ in range(300)]))
    with spies.counted(dot, "lay_out") as layouts:
        assert "a term is cut" in page.report_page(Report([finding]))
    assert layouts == []


def test_of_very_many_layers_some_are_plotted_from_the_first_to_the_last():
    rows = [Layer(f"layer {number}", "Linear", 1) for number in range(500)]
    samples = [Sample(step, {row.name: 1.0 for row in rows}) for step in (1, 2)]
    curves = plots.norms(Gradients(rows, samples=samples)).curves
    assert len(curves) < 100 and (curves[0].name, curves[-1].name) == ("layer 0", "layer 499")


@pytest.mark.parametrize("as_text", [str, tables.out_of_memory_note])
def test_the_memory_of_many_lines_fits_a_terminal(as_text):
    text = as_text(Memory(100, [Row(f"main.py:{line}", 1) for line in range(100)], [], []))
    assert text.count("\n") < 20 and re.search(r"\d+ more", text)


def test_a_long_plan_shows_both_ends(x):
    text = str(gradsan.plan(wander(x, 300).sum()))
    assert text.count("\n") < 60 and "more ..." in text
    assert "SumBackward0" in text and "AccumulateGrad" in text


def test_a_plug_ins_long_manual_is_cut_to_what_github_accepts():
    log = json.loads(sarif.to_sarif(Report([Finding("wordy", "a fault")]), lambda kind: "wordy: " + "word " * 500))
    (rule,) = log["runs"][0]["tool"]["driver"]["rules"]
    assert len(rule["shortDescription"]["text"]) <= 1024 and len(rule["fullDescription"]["text"]) <= 1024


def test_an_endless_line_of_source_is_cut_short(watched):
    (finding,) = watched(f"y = torch.tensor({[0.5] * 500}, requires_grad=True).exp()\nprint(y.grad)").findings
    assert max(len(event.source) for event in finding.events) < 300


def test_many_layers_that_work_in_place_get_a_few_edits_with_short_previews(watched):
    layers = "    nn.Linear(2, 2), nn.Sigmoid(), nn.ReLU(inplace=True),\n    nn.Identity(),\n" * 20
    (finding,) = watched(f"model = nn.Sequential(\n{layers})\nmodel(torch.ones(2)).sum().backward()").findings
    patches = [patch for fix in finding.fixes for patch in fix.patches]
    longest = max((patch.preview for patch in patches), key=len)
    assert len(patches) < 8
    assert len(longest) < 30 and longest[-1].strip() == "..."


HELD_BACK = {
    "an error, until its traceback is out": Finding("no-graph", "a fault", "error", raises=True),
    "a rank's warning, until the others have found it too": Finding("cut-term", "a fault", ranks=[0]),
}


@pytest.mark.parametrize("name", HELD_BACK)
def test_a_finding_is_held_back_for_a_moment(name, monkeypatch, capfd):
    monkeypatch.setattr(reporter, "time", clock := spies.Clock())
    live = reporter.Reporter(concise=True)
    for seconds, is_shown in [(0, False), (0.5, False), (10, True)]:
        clock.sleep(seconds)
        live.show_findings([HELD_BACK[name]])
        assert ("a fault" in capfd.readouterr().err) == is_shown
