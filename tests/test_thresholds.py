"""Why kinds wait for a fault to repeat: for a moment, each of these is harmless or is meant."""

import textwrap

import pytest

SETUP = """
model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
def loss_of(squash=torch.tanh):
    return model[2](squash(model[:2](torch.randn(8, 4)))).pow(2).mean()
def update(loss):
    optimizer.zero_grad(set_to_none=False)
    loss.backward()
    optimizer.step()
"""
BRIEF_AND_LASTING = {
    "graph-leak": (
        "kept = []\nfor step in range({}):\n    kept.append(loss_of())\n    update(kept[-1])",
        (12, 60),
    ),
    "ineffective-clip": (
        """
        for step in range({}):
            nn.utils.clip_grad_norm_(model.parameters(), 0.001)
            update(loss_of())
        """,
        (1, 12),
    ),
    "wrong-mode": (
        """
        for step in range(3 + {}):
            update(loss_of())
            if step == 2:
                model.eval()
                with torch.no_grad():
                    loss_of()
        """,
        (1, 12),
    ),
    "frozen-but-updated": (
        """
        for step in range(2 + {}):
            update(loss_of())
            if step == 1:
                model[0].requires_grad_(False)
        """,
        (1, 12),
    ),
    "zero-gradient": ("for step in range({}):\n    update(loss_of(torch.round))", (1, 12)),
    "step-order": ("for step in range({}):\n    optimizer.step()", (2, 16)),
    "lost-update": (
        """
        weight = nn.Parameter(torch.ones(64, dtype=torch.bfloat16))
        optimizer = torch.optim.SGD([weight, *model.parameters()], lr=1e-4)
        for step in range({}):
            update(loss_of() + weight.sum())
        """,
        (8, 40),
    ),
    "untrained-parameter: left out": (
        "spare = nn.Linear(4, 4)\nfor step in range({}):\n    update(loss_of(spare))",
        (2, 3),
    ),
    "untrained-parameter: made anew": ("for step in range({}):\n    update(loss_of(nn.Linear(4, 4)))", (2, 4)),
    "untrained-parameter: no rate": (
        "optimizer.param_groups[0]['lr'] = 0.0\nfor step in range({}):\n    update(loss_of())",
        (2, 16),
    ),
}


@pytest.mark.parametrize("name", BRIEF_AND_LASTING)
def test_it_is_a_fault_only_if_it_lasts(name, watched):
    program, (brief, lasting) = BRIEF_AND_LASTING[name]
    source = SETUP + textwrap.dedent(program)
    outcome = watched(source.format(brief))
    assert (outcome.error, outcome.kinds) == (None, [])
    assert watched(source.format(lasting)).kinds == [name.partition(":")[0]]
