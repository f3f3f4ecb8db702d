"""The environment variables that keep libraries working inside a trial."""

import os
import secrets
from contextlib import ExitStack, suppress

from gradsan.trials.sandbox import processes
from gradsan.trials.sandbox.containment import Containment, Folder

_TRACKERS_OFFLINE = {
    "WANDB_MODE": "offline",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "offline",
    "MLFLOW_TRACKING_URI": "",
}
_HUB_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
"""Without these, the Hugging Face libraries keep trying their server before they use the cache."""
_LOOPBACK_ONLY = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME"), "lo"
)
_COMPILER_FOLDERS = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
"""A compiler reads what Python wrote there, and would not find a file that was redirected."""
_LONGEST_TMPDIR = 40
"""The path of a Unix socket may have about 100 bytes, and multiprocessing adds 32 to TMPDIR."""


def for_trial(containment: Containment, folder: Folder, cleanup: ExitStack) -> dict[str, str]:
    variables = {processes.MARK: folder.path, **_TRACKERS_OFFLINE}
    if not containment.allows_network:
        variables |= _HUB_OFFLINE
    if containment.has_own_network:
        variables |= _LOOPBACK_ONLY
    if not containment.has_mounts:
        variables["TMPDIR"] = _short_name(folder.temporary, cleanup)
        variables["PYTHONDONTWRITEBYTECODE"] = (
            "1"  # it is written past the functions that are redirected
        )
        for name in _COMPILER_FOLDERS:
            variables[name] = os.path.join(folder.temporary, name.lower())
    return variables


def _short_name(path: str, cleanup: ExitStack) -> str:
    if os.name == "posix" and len(os.fsencode(path)) > _LONGEST_TMPDIR:
        link = f"/tmp/gradsan-{secrets.token_hex(6)}"
        with suppress(OSError):
            os.symlink(path, link)
            cleanup.callback(os.unlink, link)
            return link
    return path
