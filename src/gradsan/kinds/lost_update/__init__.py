"""lost-update: a weight is held in half precision, and its updates are too small to change it.

bfloat16 has about three digits. The next number after 1.0 is 1.008, so 1.0 + 0.0001 is 1.0 again,
in every step. Weights near 1, such as those of normalization layers, are the first to get stuck.

The mistake:

    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    for x in torch.randn(30, 8, 4):
        optimizer.zero_grad()
        y = model(x.bfloat16())
        (y.float() - x).pow(2).mean().backward()
        optimizer.step()

The fix keeps the weights in float32, and only computes in half precision:

    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)
    for x in torch.randn(30, 8, 4):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x)
        (y.float() - x).pow(2).mean().backward()
        optimizer.step()

Not reported, because these updates are large enough:

    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for x in torch.randn(30, 8, 4):
        optimizer.zero_grad()
        y = model(x.bfloat16())
        (y.float() - x).pow(2).mean().backward()
        optimizer.step()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.interface import Context, Detector, Provisional, Verdict
from gradsan.kinds.lost_update.deciding import ENOUGH_STEPS, StuckWeights
from gradsan.model.events import Call
from gradsan.model.probed import HalfStep

if TYPE_CHECKING:
    from gradsan.kinds.lost_update import explaining
else:
    explaining = LazyModule("gradsan.kinds.lost_update.explaining")


class LostUpdate(Detector):
    kind = "lost-update"
    needs = (HalfStep,)

    def __init__(self) -> None:
        self._by_optimizer: dict[int, StuckWeights] = {}

    def on_event(self, event: HalfStep, seen: Context) -> Iterable[Verdict]:
        self._by_optimizer.setdefault(event.optimizer, StuckWeights()).note(event)
        if not event.steps:
            self.least_steps = ENOUGH_STEPS + 1  # only a program in half precision needs them
            seen.walk_in(seen.history.step + ENOUGH_STEPS)
        return self._review(seen)

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        return self._review(seen)

    def _review(self, seen: Context) -> Iterable[Verdict]:
        for stuck in self._by_optimizer.values():
            step = stuck.take_answers()
            if step:
                finding = explaining.finding(step, stuck.percentages, seen)
                yield Provisional(finding, unless=stuck.have_all_moved, awaits_turn=True)
            if stuck.waiting:
                seen.walk_in(seen.history.step + 1)
