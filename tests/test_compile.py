"""torch.compile with its default backend."""

import shutil

import pytest

import forked
import support

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the default backend needs a C++ compiler")

PROGRAM = """
    import sys
    from torch._dynamo.utils import counters
    from torch._inductor import config

    config.cpp.vec_isa_ok = False  # or it compiles a trial program for each set of vector instructions
    cell = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
    advance = torch.compile(lambda x, state: (cell(x) * state).tanh(), fullgraph=True)
    update = torch.compile(optimizer.step, backend="eager")
    state = torch.ones(2, 4, requires_grad=True)
    for step, x in enumerate(torch.randn(70, 2, 4)):
        if not (sys.argv[1:] and step == 65):
            state = state.detach().requires_grad_()
        state = advance(x, state)
        state.sum().backward()
        update()
    print(cell.weight.sum().item(), counters["stats"]["unique_graphs"], counters["graph_break"].total())
"""


def test_nothing_more_is_compiled_and_a_fault_across_regions_is_found(tmp_path):
    path = support.write(tmp_path, PROGRAM)
    options = {
        "cwd": tmp_path,
        "env": {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache"), "TORCHINDUCTOR_COMPILE_THREADS": "1"},
    }
    done, report = support.run("main.py", **options)
    assert (done.returncode, report["findings"], report["notices"]) == (0, [], [])
    assert done.stdout == forked.python("main.py", **options).stdout
    (finding,) = forked.run("main.py", "faulty", **options)[1]["findings"]
    assert (finding["kind"], finding["names"][0]) == ("carried-state", "state")
    assert finding["origin"]["line"] in {support.line_of(path, text) for text in ("= advance(", "advance = ")}
