"""Each program with a known answer gets it, and its corrected form gets none. Every picture is held to its graph."""

import os
import re

import agreement
import pytest

import forked
import known
import support
from gradsan._torch import nodes, saves
from known import EXPECTED, FAULTY, IN_SUBPROCESS

SNAPSHOTS = [
    "passenger_forecast",
    "corridor_policy_gradient",
    "kernel_autoencoder",
    "constrained_retraining",
    "two_outputs",
    "ring_gan",
    "invariant_risk",
    "soft_actor_critic",
    "video_object_detector",
    "face_triplet_mining",
    "siamese_signatures",
    "invariant_risk_history",
    "invariant_risk_second_try",
    "sparse_autoencoder",
    "tabular_vae",
    "sentence_cnn",
    "scaled_input_saliency",
]


@pytest.mark.parametrize("name", FAULTY)
def test_the_findings_are_the_known_answer(name, tmp_path):
    if name == "question_entity_encoder" and not nodes.KNOWS_FORMS:
        pytest.skip("a softmax over one element is known by its shape")
    if name == "frame_interpolation" and not saves.CAN_PEEK:
        pytest.skip("one of several saves in a list cannot be reached")
    with agreement.recorded() as sketches:
        findings = known.assert_diagnosed(name, tmp_path)
    assert name in known.EDITED or not known.printed_edits(findings[0])
    for finding in findings:
        agreement.check_finding(finding, sketches)


@pytest.mark.parametrize("name", EXPECTED)
def test_correct_program_is_quiet_and_unchanged(name, tmp_path):
    path = known.copy_correct(name, tmp_path)
    if name in IN_SUBPROCESS:
        plain, (done, report) = forked.python("main.py", cwd=tmp_path), forked.run("main.py", cwd=tmp_path)
        assert (done.returncode, report["findings"], report["notices"]) == (plain.returncode, [], [])
        assert support.results(done.stdout) == support.results(plain.stdout) != []
    else:
        outcome = support.watched(path)
        assert (outcome.error, outcome.kinds) == (None, [])
        assert "result" in outcome.printed
        assert outcome.printed == support.execute(path)[1]


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_printed_report(name, tmp_path):
    """UPDATE_SNAPSHOTS=1 writes them anew."""
    known.copy(name, tmp_path)
    flags = ["--nan"] if EXPECTED[name]["kind"] == "nan-gradient" else []
    # Its finding is shown while it still runs, and a fork would end too soon for that.
    cli = support.cli if name == "siamese_signatures" else forked.cli
    stderr = cli("run", *flags, "main.py", cwd=tmp_path).stderr
    # On a busy machine the program's own traceback or warning can come after a finding, which is then recalled.
    findings = re.findall(r"^(?:error|warning)\[[^\n]*\n\n.*?^  more: [^\n]*\n\n", stderr, re.MULTILINE | re.DOTALL)
    report = "".join(findings) + stderr.splitlines(keepends=True)[-1]
    report = re.sub(r"Over \d+ steps", "Over NN steps", report)  # PyTorch versions differ by one
    snapshot = support.TESTS / "snapshots" / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        snapshot.write_text(report)
    assert report == snapshot.read_text()
    if name == "siamese_signatures":  # it always goes on to fail after its finding
        assert "(in full above)" in stderr
