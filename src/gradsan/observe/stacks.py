"""From frames to the user's stack."""

from types import CodeType, FrameType

from gradsan._torch.functions import RELAY
from gradsan.model.site import Site, Stack
from gradsan.source import files, positions
from gradsan.source.ownership import is_plumbing, is_users

DEEPEST = 24
_MOST_SITES, _MOST_CALLERS = 100_000, 5000

users_files: dict[str, bool] = {}
"""Read on every node, where calling a function would cost too much."""
_sites: dict[tuple[int, int], tuple[Site, CodeType]] = {}
_callers: dict[tuple[int, ...], tuple[tuple[Stack, str | None], list[CodeType]]] = {}


def is_users_frame(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file not in users_files:
        # `python -c` shares its name with generated code, which is nobody's.
        users_files[file] = is_users(file) or (file == "<string>" and frame.f_back is None)
    return users_files[file] and frame.f_code.co_name != RELAY


def nearest_users(frame: FrameType | None) -> FrameType | None:
    while frame is not None and (
        users_files.get(frame.f_code.co_filename) is False or not is_users_frame(frame)
    ):
        frame = frame.f_back
    return frame


def site_at(code: CodeType, instruction: int) -> Site:
    key = (
        id(code),
        instruction,
    )  # hashing a code object reads all of it; the entry keeps the id taken
    if (known := _sites.get(key)) is None:
        if len(_sites) > _MOST_SITES:
            _sites.clear()
        seen = files.running.setdefault(code.co_filename, [])
        if len(seen) < 64 and not any(code is other for other in seen) and not _is_resumed(code):
            seen.append(code)
        site = positions.site_of(code, max(instruction, 0))
        known = _sites[key] = (site, code)
    return known[0]


def forget() -> None:
    """A new watch starts afresh: files may have been edited and reloaded since the last one."""
    _sites.clear()
    _callers.clear()
    files.forget()


def _is_resumed(code: CodeType) -> bool:
    """Whether torch.compile rewrote it."""
    return code.co_name.startswith("torch_dynamo_resume") or any(
        name.startswith("__") and name[-1].isalnum() for name in code.co_names
    )


def users_frames(frame: FrameType | None) -> list[FrameType]:
    """Innermost first. A program that is installed as a whole has none, and its nearest frames stand in."""
    frames, first = [], frame
    while frame is not None:
        if is_users_frame(frame):
            frames.append(frame)
        frame = frame.f_back
    if not frames:
        while first is not None:
            if (
                not is_plumbing(first.f_globals.get("__name__") or "torch")
                and first.f_code.co_name != RELAY
            ):
                frames.append(first)
            first = first.f_back
    return frames[:DEEPEST]


def stack_of(frames: list[FrameType]) -> Stack:
    return tuple([site_at(frame.f_code, frame.f_lasti) for frame in frames])


def place_of(frame: FrameType) -> int:
    """One number for an instruction, since that is hashed faster than a pair."""
    return (id(frame.f_code) << 16) + frame.f_lasti


def key_of(frame: FrameType | None) -> tuple[int, ...]:
    key: list[int] = []
    while frame is not None:
        key.append((id(frame.f_code) << 16) + frame.f_lasti)
        frame = frame.f_back
    return tuple(key)


def caller(frame: FrameType) -> tuple[Stack, str | None]:
    """The user's stack and the calling library. Every backward call and traced event asks, so the answer is kept."""
    if (known := _callers.get(place := key_of(frame))) is None:
        if len(_callers) > _MOST_CALLERS:
            _callers.clear()
        stack, library = stack_of(users_frames(frame)), calling_library(frame)
        if library and frame.f_globals.get("__name__") == "torch.autograd":
            files.library_backwards.update(stack[:1])
        known = _callers[place] = (stack, library), []
        above: FrameType | None = frame
        while above is not None:
            known[1].append(above.f_code)  # it keeps its id taken
            above = above.f_back
    return known[0]


def calling_library(frame: FrameType | None) -> str | None:
    """The module between the user's code and PyTorch's own backward() or grad(), if there is one."""
    while frame is not None and not is_users_frame(frame):
        module: str = frame.f_globals.get("__name__") or ""
        if module not in _ENTRY_POINTS and not module.startswith("gradsan."):
            return module
        frame = frame.f_back
    return None


_ENTRY_POINTS: tuple[str, ...] = (
    "torch.autograd",
    "torch._tensor",
    "torch.overrides",
    "torch.utils._device",
)
_ENTRY_POINTS += ("torch.autograd.grad_mode", "torch.utils._contextlib")
