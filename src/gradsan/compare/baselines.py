"""Baselines on disk."""

import base64
import json
import zlib

from gradsan.compare.sides import Baseline
from gradsan.model.codec import decode, encode
from gradsan.model.errors import UsageError
from gradsan.model.recording import SKETCH_SIZE, Recording
from gradsan.report import storage

FORMAT = "gradsan baseline"
VERSION = 1
LARGEST = 256 * 2**20
_DIGITS = 8
"""As many as float32 has."""


def save(path: str, baseline: Baseline) -> int:
    """Returns its size in bytes. The recording is compressed, which also gives it a checksum."""
    rounded = json.loads(json.dumps(encode(baseline.recording)), parse_float=_rounded)
    data = json.dumps(rounded, separators=(",", ":")).encode()
    if len(data) > LARGEST:
        raise UsageError(
            f"the baseline would hold more than {LARGEST // 2**20} MiB: give fewer --updates"
        )
    packed = base64.b64encode(zlib.compress(data)).decode()
    stored = {"format": FORMAT, "version": VERSION, "command": baseline.label, "recording": packed}
    text = json.dumps(stored, indent=1) + "\n"
    try:
        storage.write_whole(path, text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return len(text)


def _rounded(number: str) -> float:
    return float(f"{float(number):.{_DIGITS}g}")


def load(path: str) -> Baseline:
    stored = storage.load_json(path, LARGEST, "baseline")
    if not isinstance(stored, dict):
        stored = {}
    _require_known_format(path, stored)
    try:
        command = decode(str, stored.get("command"), "command")
        packed = decode(str, stored.get("recording"), "recording")
        recording = decode(Recording, _unpacked(packed), "recording")
        _require_whole(recording)
    except (ValueError, RecursionError, zlib.error) as error:
        raise UsageError(f"{path} is damaged ({error}): save it again") from None
    return Baseline(f"{path} (saved from {command})", recording)


def _require_known_format(path: str, stored: dict[str, object]) -> None:
    version = stored.get("version")
    if stored.get("format") != FORMAT or type(version) is not int:
        what = "a report, not a baseline" if "findings" in stored else "not a gradsan baseline"
        raise UsageError(f"{path} is {what}: `gradsan compare --save` writes one")
    if version > VERSION:
        raise UsageError(
            f"{path} has version {version}, and this gradsan reads up to {VERSION}: upgrade it"
        )


def _unpacked(packed: str) -> object:
    decompressor = zlib.decompressobj()
    data = decompressor.decompress(base64.b64decode(packed), LARGEST)
    if not decompressor.eof:
        raise ValueError("its recording is cut short, or too large")
    return json.loads(data)


def _require_whole(recording: Recording) -> None:
    if not recording.updates:
        raise ValueError("it has no update")
    sketches = [weight.start for weight in recording.weights.values()]
    for update in recording.updates:
        if not update.weights.keys() <= recording.weights.keys():
            raise ValueError("an update is of a weight that it does not have")
        for entry in update.weights.values():
            sketches.append(entry.change)
            if entry.gradient:
                sketches.append(entry.gradient)
    if any(len(sketch) != SKETCH_SIZE for sketch in sketches):
        raise ValueError("a sketch has the wrong length")
