"""Each manual page's three programs do what it says."""

import re

import pytest

import support
from gradsan.kinds import registry
from gradsan.model.finding import KINDS


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "diverged-replicas"])  # that needs two ranks
def test_mistake_fix_and_look_alike(kind, watched, one_rank_if_needed):
    page = registry.manual(kind)
    mistake, fix, look_alike = re.findall(r":\n\n((?:    .*\n)+)", page)
    assert page.startswith(f"{kind}: ")
    assert "\nNot reported" in page
    assert watched(mistake, nan=True, verify=True).kinds == [kind]
    for program in (fix, look_alike):
        outcome = watched(program, nan=True, verify=True)
        assert (outcome.error, outcome.kinds) == (None, [])


def test_explain_lists_every_kind(tmp_path):
    assert [line.split()[0] for line in support.cli("explain", cwd=tmp_path).stdout.splitlines()] == list(KINDS)
    assert support.cli("explain", "graph-leak", cwd=tmp_path).stdout == registry.manual("graph-leak")
