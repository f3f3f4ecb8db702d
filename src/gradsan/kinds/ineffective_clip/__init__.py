"""ineffective-clip: gradients are clipped at a moment when that does not limit the update.

Clipping shrinks what is in .grad right now. So it belongs after backward(), which fills .grad, and before
step(), which reads it. Anywhere else it raises no error and protects nothing.

The mistake:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for x in torch.randn(8, 4, 2):
        optimizer.zero_grad()
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        layer(x).pow(2).mean().backward()
        optimizer.step()

The fix clips just before the step:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for x in torch.randn(8, 4, 2):
        optimizer.zero_grad()
        layer(x).pow(2).mean().backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        optimizer.step()

These mistakes are reported too:

- The clip comes after step().
- The clip is given `model.parameters()` from a variable. That is an iterator, and it runs out after one use.
- With a GradScaler, the clip comes before `scaler.unscale_(optimizer)`. It then shrinks gradients that are
  thousands of times too large, and after unscaling next to nothing is left of them.

Not reported, because an infinite limit only measures the norm:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for x in torch.randn(8, 4, 2):
        optimizer.zero_grad()
        layer(x).pow(2).mean().backward()
        optimizer.step()
        norm = nn.utils.clip_grad_norm_(layer.parameters(), float("inf"))
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.ineffective_clip.deciding import ENOUGH_UPDATES, Clips
from gradsan.kinds.interface import Context, Detector, Provisional, Verdict
from gradsan.model.events import Call, Update
from gradsan.model.probed import Clip

if TYPE_CHECKING:
    from gradsan.kinds.ineffective_clip import explaining
else:
    explaining = LazyModule("gradsan.kinds.ineffective_clip.explaining")

_MOST_CLOSER_LOOKS = 24


class IneffectiveClip(Detector):
    kind = "ineffective-clip"
    needs = (Clip, Update)
    least_steps = ENOUGH_UPDATES

    def __init__(self) -> None:
        self.clips = Clips()
        self.closer_looks = 0
        self.norm: float | None = None

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        self.norm = seen.gradient_norm(call.leaves or ()) if self.clips.is_in_doubt else None
        return ()

    def on_event(self, event: Clip | Update, seen: Context) -> Iterable[Verdict]:
        if isinstance(event, Clip):
            self.clips.note(event, seen.history)
        elif self.clips.latest:
            held = {
                key
                for key, gradient in seen.gradients().items()
                if event.optimizer in gradient.optimizers
            }
            for miss in self.clips.review(event, held, seen.history):
                finding = explaining.finding(miss, self.norm)
                yield Provisional(finding, likely=True, unless=miss.is_disproved)
        if self.clips.is_in_doubt and self.closer_looks < _MOST_CLOSER_LOOKS:
            self.closer_looks += 1
            _walk_next_update(seen)


def _walk_next_update(seen: Context) -> None:
    """With gradient accumulation, that is several steps away."""
    steps = sorted({update.step for update in seen.history.updates})
    expected = 2 * steps[-1] - steps[-2] if len(steps) > 1 else 0
    for step in (expected - 1, expected):
        seen.walk_in(max(step, seen.history.step + 1))
