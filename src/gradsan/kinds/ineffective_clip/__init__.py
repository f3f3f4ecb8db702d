"""ineffective-clip: gradients are clipped at a moment when that does not limit the update.

Clipping shrinks what is in .grad right now. So it belongs after backward(), which fills .grad, and
before step(), which reads it. Anywhere else it raises no error and protects nothing.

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
- The clip is given `model.parameters()` from a variable. That is an iterator, and it runs out after
  one use.
- With a GradScaler, the clip comes before `scaler.unscale_(optimizer)`. It then shrinks gradients
  that are thousands of times too large, and after unscaling next to nothing is left of them.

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
from gradsan.kinds.common import optimizers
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
    least_steps = ENOUGH_UPDATES + 1  # a clip after a step is judged at the next step

    def __init__(self) -> None:
        self._clips = Clips()
        self._closer_looks = 0
        self._last_norm: float | None = None

    def after_backward(self, call: Call, seen: Context) -> Iterable[Verdict]:
        self._last_norm = None
        if self._clips.is_undecided:
            self._last_norm = seen.gradient_norm(call.leaves or ())
        return ()

    def on_event(self, event: Clip | Update, seen: Context) -> Iterable[Verdict]:
        if isinstance(event, Clip):
            self._clips.note(event, seen.history)
        elif self._clips.lines:
            held = optimizers.leaves_of(event.optimizer, seen)
            for useless in self._clips.review(event, held, seen.history):
                finding = explaining.finding(useless, self._last_norm)
                yield Provisional(finding, likely=True, unless=useless.is_disproved)
        if self._clips.is_undecided and self._closer_looks < _MOST_CLOSER_LOOKS:
            self._closer_looks += 1
            _walk_next_update(seen)


def _walk_next_update(seen: Context) -> None:
    """With gradient accumulation the next update is several steps away, so its step is guessed."""
    steps = sorted({update.step for update in seen.history.updates})
    expected = 2 * steps[-1] - steps[-2] if len(steps) > 1 else 0
    for step in (expected - 1, expected):
        seen.walk_in(max(step, seen.history.step + 1))
