"""Sets up what holds a trial on Linux.

Mounts, the root folder, Landlock and seccomp each belong to a thread and to what it starts. So the
supervisor has three threads. The main one sees the real files, and cleans up. The second builds the
view and answers the filter. The third confines itself, and starts the program.
"""

import signal
from collections.abc import Callable
from queue import SimpleQueue

from gradsan.trials.sandbox.containment import Containment, Folder
from gradsan.trials.sandbox.linux import (
    inbound_rules,
    landlock,
    libc,
    namespaces,
    ring_rules,
    seccomp,
    signal_rules,
)
from gradsan.trials.sandbox.linux.file_rules import FileRules
from gradsan.trials.sandbox.linux.mounts import View
from gradsan.trials.sandbox.linux.network_rules import NetworkRules

_MOST_NAMED = 20


class Confinement:
    def __init__(self, containment: Containment, folder: Folder) -> None:
        self._containment = containment
        self._folder = folder
        self._view: View | None = None
        self._files = FileRules(folder.path)
        self._network: NetworkRules | None = None
        self._rules: dict[str, seccomp.Rule] = {}
        self._listener: SimpleQueue[int] = SimpleQueue()

    @property
    def refused_addresses(self) -> list[str]:
        return list(self._network.refused)[:_MOST_NAMED] if self._network else []

    @property
    def refused_paths(self) -> list[str]:
        return list(self._files.refused)[-_MOST_NAMED:]

    def enter_namespaces(self) -> None:
        """Must be called before the supervisor has threads."""
        # A daemon that leaves its parent then stays a descendant.
        libc.prctl(libc.CHILD_SUBREAPER, 1)
        if self._containment.has_mounts:
            self._view = View(self._folder, is_privileged=namespaces.enter())
        if self._containment.has_own_network:
            namespaces.leave_network()

    def serve(self, start_thread: Callable[[], object]) -> None:
        if self._view:
            self._view.build()
            if not self._containment.allows_network:
                self._view.add_own_host_name()
        self._choose_rules()
        start_thread()
        if self._containment.has_filter:
            seccomp.serve(self._listener.get(), self._rules)

    def _choose_rules(self) -> None:
        view = self._view
        allows_network = self._containment.allows_network
        if view:
            reveal = view.reveal_socket if allows_network else None
            self._network = NetworkRules(self._folder.path, str(view.root), reveal)
        elif not allows_network:
            self._network = NetworkRules(self._folder.path, "", None)
        self._rules = signal_rules.rules() | ring_rules.rules()
        if self._network:
            self._rules |= self._network.rules()
        if not (allows_network or self._containment.has_own_network):
            self._rules |= inbound_rules.rules()
        if not view:
            self._rules |= self._files.rules()

    def confine_this_thread(self) -> None:
        if self._view:
            self._view.enter()
        elif landlock.is_available():
            landlock.allow_changes_only_in([self._folder.path, "/dev", "/proc"])
        if self._containment.has_filter:
            self._listener.put(seccomp.install(self._rules))

    def before_exec(self) -> None:
        """The program ends even if its supervisor is killed."""
        libc.prctl(libc.PARENT_DEATH_SIGNAL, signal.SIGKILL)

    def clean_up(self) -> None:
        self._files.clean_up()
