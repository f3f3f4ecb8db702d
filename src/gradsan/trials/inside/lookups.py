"""Notes the hosts that a trial fails to look up. The supervisor sees only the name server."""

import functools
from contextlib import suppress
from types import ModuleType
from typing import Any

from gradsan.imports import after_import


def note_failures(file: str) -> None:
    def in_socket(socket: ModuleType) -> None:
        look_up = socket.getaddrinfo

        @functools.wraps(look_up)
        def getaddrinfo(host: Any, port: Any, *arguments: Any, **options: Any) -> Any:
            try:
                return look_up(host, port, *arguments, **options)
            except socket.gaierror:
                if port and host != socket.gethostname():
                    with suppress(OSError), open(file, "a", encoding="utf-8") as notes:
                        print(f"{host}:{port}", file=notes)
                raise

        vars(socket)["getaddrinfo"] = getaddrinfo

    after_import("socket", in_socket)
