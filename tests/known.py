"""The programs with known answers."""

import json
import shutil
from pathlib import Path

import pytest

import support

EXPECTED = {path.parent.name: json.loads(path.read_text()) for path in sorted(support.CASES.glob("*/expected.json"))}
FAULTY = [name for name, expected in EXPECTED.items() if expected["kind"]]
IN_SUBPROCESS = {"ddp_gloo", "compiled_model", "cli_exit_code", "accelerate_loop", "radical_templates"}
IN_SUBPROCESS |= {"sharded_then_moved", "ddp_local_sgd"}
KINDS_WITHOUT_EDIT = (None, "nan-gradient", "zero-gradient", "wrong-backward", "unreduced-parameter", "lost-update")
NO_EDIT = {
    "denoiser_own_checkpoint",
    *("critic_left_frozen", "deferred_report_lambdas", "frozen_after_head_swap", "object_coordinate_bins"),
    *("hooked_layer_gradient_flow", "penalty_on_resampled_input", "lazy_head_in_forward", "road_mask_overlap"),
    *("thresholded_dice", "mask_adapter_forced_loss"),
}
EDITED = [name for name, case in EXPECTED.items() if case["kind"] not in KINDS_WITHOUT_EDIT and name not in NO_EDIT]
"""test_fix.py applies and runs their edits. No other case may print one."""


def printed_edits(finding):
    shown = [fix for i, fix in enumerate(finding.fixes) if i == 0 or fix.rival]
    return [fix.patches[0] for fix in shown if fix.patches]


def copy(name, folder, program="main.py"):
    for package in EXPECTED[name].get("needs", ()):
        pytest.importorskip(package)
    shutil.copytree(support.CASES / name, folder, dirs_exist_ok=True)
    (folder / program).replace(folder / "main.py")
    return folder / "main.py"


def place(site):
    return site and f"{Path(site.file).name}:{site.line}"


def copy_correct(name, folder):
    return copy(name, folder, "fixed.py" if EXPECTED[name]["kind"] else "main.py")


def options(name):
    return {"nan": EXPECTED[name]["kind"] == "nan-gradient", "verify": EXPECTED[name]["kind"] == "wrong-backward"}


def assert_diagnosed(name, tmp_path):
    expected = EXPECTED[name]
    findings = support.watched(copy(name, tmp_path), **options(name)).findings
    assert [finding.kind for finding in findings] == [expected["kind"], *expected.get("then", [])]
    first = findings[0]
    got = {"names": first.names[:1], "origin": [place(first.origin)], "trigger": [place(first.trigger)]}
    for key, value in {**got, "fixes": [first.fixes[0].kind]}.items():
        assert not expected.get(key) or (value and value[0] in expected[key]), key
    return findings
