"""The memory and the gradients on the HTML page, in a real browser."""

import torch
from torch import nn

import gradsan
import support
from gradsan.model.finding import Report
from gradsan.model.gradients import Sample
from gradsan.report.page import report_page
from networks import Decoder, loss_of


def test_folded_rows_open_and_every_cell_is_in_view(tmp_path, opened):
    decoder = Decoder()
    with gradsan.watch():
        memory = gradsan.memory(loss_of(decoder), decoder)
    deep = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()) for _ in range(12)))
    deep[10:].requires_grad_(False)
    deep(torch.ones(4)).sum().backward()
    name = "base_model_with_a_long_name_" * 2 + support.AWKWARD[0]
    gradients = gradsan.grads(nn.ModuleDict({name: deep}))
    norms = {row.name: row.norm for row in gradients if row.norm}
    gradients.samples = [Sample(1, norms), Sample(2, norms)]
    path = tmp_path / "page.html"
    path.write_text(report_page(Report([], processes=1, memory=memory, gradients=gradients)), "utf-8")

    with opened(path) as page:
        assert "the gradient vanishes" in page.inner_text("header") and "no findings" not in page.inner_text("body")
        assert name in page.inner_text("#gradients h2") and page.locator(".norms polyline").count() == 10
        folds = {f"{len(memory.by_module) - 12} more": memory.by_module[-1].name, "2 frozen layers": f"{name}.11.0"}
        for summary, hidden in folds.items():
            table = page.locator("table", has=page.get_by_text(summary, exact=True))
            assert hidden not in table.inner_text()
            table.locator("summary").click()
            assert hidden in table.inner_text()
        for width in (1280, 375):
            page.set_viewport_size({"width": width, "height": 800})
            boxes = page.locator("html, .scrolls")
            assert not any(boxes.evaluate_all("boxes => boxes.map(box => box.scrollWidth > box.clientWidth)"))
