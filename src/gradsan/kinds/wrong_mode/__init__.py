"""wrong-mode: a model trains in eval mode, or drops values in eval mode.

model.eval() switches dropout off, and makes batch norm use its stored statistics. It lasts until
you call model.train(). If you forget that after a validation, the rest of the training runs without
both.

The mistake:

    model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.5), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, x in enumerate(torch.randn(12, 4, 2)):
        optimizer.zero_grad()
        model(x).pow(2).mean().backward()
        optimizer.step()
        if step % 4 == 3:
            model.eval()
            with torch.no_grad():
                score = model(x).mean()

The fix switches back before training goes on:

    model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.5), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, x in enumerate(torch.randn(12, 4, 2)):
        model.train()
        optimizer.zero_grad()
        model(x).pow(2).mean().backward()
        optimizer.step()
        if step % 4 == 3:
            model.eval()
            with torch.no_grad():
                score = model(x).mean()

It is also reported if dropout goes on in eval mode, which makes predictions random. That happens
with:

- `F.dropout(x, p)` without `training=self.training`;
- `F.scaled_dot_product_attention(..., dropout_p=p)`, which never looks at the mode;
- an `nn.Dropout` that is made inside forward(), where eval() cannot reach it.

For Monte Carlo dropout, pass `training=True` or call train() on the Dropout layers. Neither is
reported.

Not reported, because the model is in eval mode from the start:

    model = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.5), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.eval()
    for step, x in enumerate(torch.randn(12, 4, 2)):
        optimizer.zero_grad()
        model(x).pow(2).mean().backward()
        optimizer.step()
        if step % 4 == 3:
            model.eval()
            with torch.no_grad():
                score = model(x).mean()
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.common import optimizers
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.kinds.wrong_mode.deciding import ENOUGH_UPDATES, EvalUpdates, is_intended
from gradsan.model.events import Update
from gradsan.model.probed import CallInEvalMode, DropoutInEvalMode
from gradsan.model.site import Stack

if TYPE_CHECKING:
    from gradsan.kinds.wrong_mode import explaining
else:
    explaining = LazyModule("gradsan.kinds.wrong_mode.explaining")


class WrongMode(Detector):
    kind = "wrong-mode"
    needs = (CallInEvalMode, DropoutInEvalMode, Update)
    least_steps = ENOUGH_UPDATES + 1  # one step comes before the validation

    def __init__(self) -> None:
        self._updates = EvalUpdates()
        self._reported_dropouts: set[Stack] = set()

    def on_event(
        self, event: CallInEvalMode | DropoutInEvalMode | Update, seen: Context
    ) -> Iterable[Verdict]:
        if isinstance(event, DropoutInEvalMode):
            line = event.stack[:1]
            if not is_intended(event) and line not in self._reported_dropouts:
                self._reported_dropouts.add(line)
                yield explaining.dropout_in_eval_mode(event)
        elif isinstance(event, CallInEvalMode):
            if self._updates.note_call(event):
                seen.walk_in(seen.history.step + 1)
        elif self._updates.pending:
            held = optimizers.leaves_of(event.optimizer, seen)
            for training in self._updates.note_update(event, held):
                yield explaining.training_in_eval_mode(training)
