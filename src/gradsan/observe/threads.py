"""The threads of the program that have made nodes or called backward."""

import threading


class TrainingThreads:
    def __init__(self) -> None:
        self._identities: set[int] = set()
        self.device_made_nodes = False
        """Whether PyTorch's own thread for a GPU has. It does so under create_graph=True."""

    def add_current(self) -> None:
        self._identities.add(threading.get_ident())

    @property
    def is_single(self) -> bool:
        """Only then may .grad be read: reading it while another thread sets it crashes."""
        return len(self._identities) <= 1

    @property
    def are_several_alive(self) -> bool:
        if self.is_single:
            return False
        alive = {thread.ident for thread in threading.enumerate()}
        return len(self._identities & alive) > 1
