"""aliased-weights: a state that you kept for later has followed the live weights.

state_dict() copies nothing. Its tensors share their memory with the model, so each step() changes
them too. The "best" state is then always the last one, and loading it back does nothing.

The mistake:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for step, x in enumerate(torch.randn(8, 4, 2)):
        optimizer.zero_grad()
        layer(x).pow(2).mean().backward()
        optimizer.step()
        if step == 3:
            best = layer.state_dict()
    layer.load_state_dict(best)

The fix takes a copy:

    import copy
    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for step, x in enumerate(torch.randn(8, 4, 2)):
        optimizer.zero_grad()
        layer(x).pow(2).mean().backward()
        optimizer.step()
        if step == 3:
            best = copy.deepcopy(layer.state_dict())
    layer.load_state_dict(best)

It is also reported if such a state is saved to a file, or loaded into another model, after further
steps. So is a running average that is the model itself, as after `ema = model` or
`copy.copy(model)`.

Not reported, because the state is used before the next step:

    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for step, x in enumerate(torch.randn(8, 4, 2)):
        optimizer.zero_grad()
        layer(x).pow(2).mean().backward()
        optimizer.step()
        if step == 3:
            best = layer.state_dict()
            nn.Linear(2, 1).load_state_dict(best)
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.imports import LazyModule
from gradsan.kinds.aliased_weights.deciding import does_harm, was_meant_as_copy
from gradsan.kinds.interface import Context, Detector, Verdict
from gradsan.model.probed import LiveStateUsed, SelfAverage

if TYPE_CHECKING:
    from gradsan.kinds.aliased_weights import explaining
else:
    explaining = LazyModule("gradsan.kinds.aliased_weights.explaining")


class AliasedWeights(Detector):
    kind = "aliased-weights"
    needs = (LiveStateUsed, SelfAverage)

    def on_event(self, event: LiveStateUsed | SelfAverage, seen: Context) -> Iterable[Verdict]:
        if isinstance(event, SelfAverage):
            if does_harm(event, seen.history):
                yield explaining.self_average(event)
        elif was_meant_as_copy(event):
            yield explaining.live_state(event, seen.history.step)
