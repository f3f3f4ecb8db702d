"""A trial reaches its own processes and no server. Every server here is the test's own, on the loopback address."""

import contextlib
import os
import socket
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import sandboxes
import support

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux contains a trial")
both_layers = pytest.mark.parametrize("layer", sandboxes.BOTH)


@pytest.fixture
def servers():
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        wanted = [
            (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
            (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
            (socket.AF_UNIX, socket.SOCK_STREAM, f"{folder}/database"),
            (socket.AF_UNIX, socket.SOCK_DGRAM, f"{folder}/log"),
            (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{uuid.uuid4().hex}"),
        ]
        made = []
        for family, kind, address in wanted:
            made.append(server := stack.enter_context(socket.socket(family, kind)))
            server.bind(address)
            server.setblocking(False)
            if kind == socket.SOCK_STREAM:
                server.listen()
        yield made


def arrivals(server):
    number = 0
    with contextlib.suppress(BlockingIOError):
        while True:
            server.accept()[0].close() if server.type == socket.SOCK_STREAM else server.recv(9)
            number += 1
    return number


def name_of(server):
    address = server.getsockname()
    return f"127.0.0.1:{address[1]}" if server.family == socket.AF_INET else os.fsdecode(address).replace("\0", "@")


def sending_to(servers):
    return f"""
        import contextlib, socket
        for family, kind, address in {[(int(one.family), int(one.type), one.getsockname()) for one in servers]}:
            ways = [lambda client: (client.connect(address), client.send(b"x"))]
            if kind == socket.SOCK_DGRAM:
                ways += [lambda client: client.sendto(b"x", address)]
                ways += [lambda client: client.sendmsg([b"x"], [], 0, address)]
            for way in ways:
                with contextlib.suppress(OSError), socket.socket(family, kind) as client:
                    way(client)
    """


@pytest.mark.parametrize("layer", sandboxes.ALL)
def test_nothing_reaches_a_server(layer, servers, tmp_path):
    said = sandboxes.run_script(layer, tmp_path, sending_to(servers))
    assert list(map(arrivals, servers)) == [0] * 5
    if layer != "without-seccomp":
        assert all(f"kept from reaching {name_of(server)}; --allow-network" in said for server in servers)


@pytest.mark.parametrize("layer", [*sandboxes.BOTH, "unprivileged"])
def test_a_flag_lets_everything_reach_its_server(layer, servers, tmp_path):
    said = sandboxes.run_script(layer, tmp_path, sending_to(servers), "--allow-network")
    assert list(map(arrivals, servers)) == [1, 3, 1, 3, 1]
    assert "kept from reaching" not in said


@pytest.mark.parametrize("layer", sandboxes.ALL)
def test_a_trial_reaches_its_own_sockets(layer, tmp_path):
    source = """
        import os, socket, tempfile
        path = os.path.join(tempfile.mkdtemp(dir=os.environ.get("TMPDIR") or "/tmp"), "s")
        for family, address in [(socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, path), (socket.AF_UNIX, "")]:
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                server, client = socket.socket(family, kind), socket.socket(family, kind)
                server.bind(address and (address + str(int(kind)) if family == socket.AF_UNIX else address))
                if kind == socket.SOCK_STREAM:
                    assert client.connect_ex(server.getsockname())  # too early, as a rank may be
                    client = socket.socket(family, kind)
                    server.listen()
                client.connect(server.getsockname())
                client.sendmsg([b"own"])
                assert (server.accept()[0] if kind == socket.SOCK_STREAM else server).recv(9) == b"own"
    """
    assert "kept from reaching" not in sandboxes.run_script(layer, tmp_path, source)


@both_layers
def test_no_other_program_can_connect_to_a_trial(layer, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    source = f"""
        import contextlib, socket
        server = socket.create_server(("127.0.0.1", {port}))
        server.settimeout(2)
        with contextlib.suppress(TimeoutError):
            server.accept()
            raise SystemExit("a stranger came in")
    """
    with ThreadPoolExecutor() as pool:
        trial = pool.submit(sandboxes.run_script, layer, tmp_path, source)
        while not wait([trial], timeout=0.05).done:
            with contextlib.suppress(OSError):
                socket.create_connection(("127.0.0.1", port), timeout=0.2).close()
        trial.result()


@both_layers
def test_a_host_that_cannot_be_looked_up_is_named(layer, tmp_path):
    source = """
        import contextlib, os, socket
        assert os.environ["HF_HUB_OFFLINE"] == "1"
        with contextlib.suppress(OSError):  # with this flag, the lookup fails without asking any server
            socket.getaddrinfo("metrics.invalid", 443, flags=socket.AI_NUMERICHOST)
    """
    assert "kept from reaching metrics.invalid:443" in sandboxes.run_script(layer, tmp_path, source)


def test_an_edit_passes_though_the_program_then_fails_to_publish(servers, tmp_path):
    publish = f"    import socket\n    socket.create_connection({servers[0].getsockname()})\n"
    support.write(tmp_path, support.CARRIED.replace("randn(5,", "randn(12,") + publish)
    done = sandboxes.fix("mounts", "main.py", cwd=tmp_path)
    assert (done.returncode, arrivals(servers[0])) == (0, 0), done.stderr
    assert "state.detach()" in done.stdout and f"kept from reaching {name_of(servers[0])}" in done.stderr


RANKS_AND_WORKERS = """
    import socket

    def train(rank, port):
        torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
        model, state = nn.Linear(2, 2), torch.zeros(2, 2)
        for x in torch.utils.data.DataLoader(torch.randn(16, 2), batch_size=2, num_workers=1):
            state = (model(x) + state).tanh()
            state.sum().backward()
            torch.distributed.all_reduce(model.weight.grad)
        torch.distributed.barrier()

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torch.multiprocessing.start_processes(train, (port,), nprocs=2, start_method="fork")
"""


@pytest.mark.parametrize("layer", [*sandboxes.BOTH, "docker"])
def test_ranks_and_workers_talk_to_each_other_under_a_long_temporary_folder(layer, tmp_path):
    support.write(tmp_path, RANKS_AND_WORKERS)
    with tempfile.TemporaryDirectory(prefix="t" * 52, dir="/tmp") as long:
        done = sandboxes.fix(layer, "main.py", cwd=tmp_path, env={"TMPDIR": long, "GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0 and "state.detach()" in done.stdout, done.stderr
    assert "kept from" not in done.stderr
