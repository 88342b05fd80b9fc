"""A real SuperLink, proxy and three SuperNodes on loopback, run from what `fedpoint deploy init` writes."""

import contextlib
import http.client
import os
import random
import shutil
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from command_line import run_json
from visits import saved, visits

import fedpoint as fp

pytest.importorskip("flwr")
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
SITES = ["east", "north", "west"]
LONGEST_WAIT = 240


class Federation:
    def __init__(self, root):
        self.root, self.folder, self.port = root, root / "a federation", free_ports(6)
        self.started = {}
        self.environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def start(self, name, script):
        with (self.root / f"{name}.log").open("ab") as log:
            self.started[name] = subprocess.Popen(
                [self.folder / script], env=self.environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def log(self, name):
        return (self.root / f"{name}.log").read_text()

    def wait_until(self, condition):
        end = time.monotonic() + LONGEST_WAIT
        while not condition():
            if time.monotonic() > end:
                logs = (f"--- {log.name}\n{log.read_text()[-3000:]}" for log in self.root.glob("*.log"))
                pytest.fail("\n".join(["Waited in vain.", *logs]))
            time.sleep(0.1)

    def finish(self, name):
        self.wait_until(lambda: self.started[name].poll() is not None)
        assert self.started.pop(name).returncode == 0, self.log(name)

    def family(self, name):
        parent = psutil.Process(self.started[name].pid)
        return [parent, *parent.children(recursive=True)]

    def kill(self, name):
        if self.started[name].poll() is None:
            # Stopped first, so that none starts a child between the listing and the end.
            stopped = set()
            while running := set(self.family(name)) - stopped:
                for process in running:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.suspend()
                stopped |= running
            for process in stopped:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.started.pop(name).wait()

    def status(self, path, port=None, method="POST"):
        trust = ssl.create_default_context(cafile=self.folder / "server/ca.crt")
        trust.verify_flags |= ssl.VERIFY_X509_STRICT
        connection = http.client.HTTPSConnection("127.0.0.1", port or self.port, context=trust, timeout=60)
        with contextlib.closing(connection):
            connection.request(method, path, b"", {"Content-Type": "application/protobuf"})
            return connection.getresponse().status

    def is_up(self):
        try:
            return self.status("/v1/fleet/pull-messages") != 502
        except ConnectionError:
            return False


def free_ports(count):
    """The first of some free ports in a row, below those that the system hands out."""
    for first in random.Random(os.getpid()).sample(range(20_000, 32_000), 100):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return first
    raise OSError("No free ports.")


@pytest.fixture
def federation(tmp_path):
    if NGINX is None:
        (pytest.fail if os.environ.get("FEDPOINT_REQUIRE_NGINX") == "1" else pytest.skip)("needs nginx")
    federation = Federation(tmp_path)
    yield federation
    for name in list(federation.started):
        federation.kill(name)


def test_a_real_federation_behind_nginx(federation):
    """One test, since tests that run side by side would each start a federation of their own."""
    set_up(federation)
    only_fleet_routes_pass_the_proxy(federation)
    a_run_outlives_a_site_killed_in_mid_round(federation)
    an_unregistered_site_is_refused(federation)
    the_site_returns_and_the_run_continues_like_the_simulator(federation)
    everything_listens_on_loopback(federation)


def set_up(federation):
    folder = federation.folder
    sites = [word for name in [*SITES, "zeta"] for word in ("--site", name)]
    method = ["--method", "scaffold", "--lr", 0.2, "--local-steps", 5, "--batch-size", 16, "--rounds", 2]
    # Flower takes up to a minute to notice a dead site, so the default deadline never comes into play.
    run_json("deploy", "init", folder, "--target", "readmitted", *sites, *method, "--port", federation.port)
    edit(folder / "app/job.py", ", 'zeta']", "]")
    for seed, name in enumerate(SITES):
        file = saved(visits(100 + 30 * seed, seed), federation.root / "tables" / f"{name}.csv")
        shutil.copy(file, folder / "sites" / name / "data.csv")
    federation.start("server", "server/start.sh")
    federation.wait_until(federation.is_up)
    (folder / "server/sites/zeta.pub").unlink()
    federation.start("register", "server/register.sh")
    federation.finish("register")
    for name in SITES:
        federation.start(name, f"sites/{name}/start.sh")


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def only_fleet_routes_pass_the_proxy(federation):
    control = "/v1/control/list-runs"
    assert federation.status(control, port=federation.port + 1) == 200
    assert federation.status("/v1/fleet/pull-messages") == 401
    for path in [
        control,
        "/v1/control/start-run",
        "/v1/control/register-node",
        "/v1/runtime/get-nodes",
        "/v1/fleet/register-node",
        "/v1/fleet/../control/list-runs",
        "/v1/fleet/%2e%2e/control/list-runs",
        "/v1/fleet/..%2fcontrol/list-runs",
        "/v1/fleet/%252e%252e/control/list-runs",
        "/v1/fleet/pull-messages/../../control/list-runs",
        "/v1/control/list-runs/../../fleet/pull-messages",
        "/v1/control/list-runs%2f..%2f..%2ffleet/pull-messages",
        "/v1/control/list-runs?/v1/fleet/pull-messages",
        "/v1/fleet/pull-messages?x=1",
        "//v1/control/list-runs",
    ]:
        assert federation.status(path) == 404, path
    assert federation.status("/docs", method="GET") == 404


def a_run_outlives_a_site_killed_in_mid_round(federation):
    federation.start("run", "server/run.sh")
    federation.wait_until(lambda: "ROUND 2]" in federation.log("north") or "Error" in federation.log("run"))
    federation.kill("north")
    federation.start("zeta", "sites/zeta/start.sh")
    federation.wait_until(lambda: "has ended" in federation.log("zeta"))
    federation.kill("zeta")
    federation.finish("run")
    result = fp.load(federation.folder / "server/runs/federated")
    assert result.rounds == 2
    assert result.drops.to_numpy().tolist() == [[0, 2, 1, "unreachable"]]
    assert result.certificate is None
    assert "north" in federation.log("run")


def an_unregistered_site_is_refused(federation):
    assert "[code: 2004]" in federation.log("zeta")
    assert "SuperNode ID" not in federation.log("zeta")


def the_site_returns_and_the_run_continues_like_the_simulator(federation):
    federation.start("north", "sites/north/start.sh")
    edit(federation.folder / "app/job.py", "rounds=2", "rounds=3")
    edit(federation.folder / "app/job.py", "quorum=None", "quorum=3")
    federation.start("run", "server/run.sh")
    federation.finish("run")
    folder = federation.folder / "server/runs/federated"
    result = fp.load(folder)
    tables = fp.tabular.prepare(federation.root / "tables", fp.tabular.TableOptions(target="readmitted"))
    expected = fp.simulate(
        fp.tabular.convex_model(tables.encoding),
        tables.clients,
        fp.Scaffold(lr=0.2, local_steps=5, batch_size=16),
        rounds=3,
        test=tables.test,
        participation=fp.Trace(np.array([[1, 1, 1], [1, 0, 1], [1, 1, 1]], bool)),
    )
    torch.testing.assert_close(result.state_dict, expected.state_dict, rtol=0, atol=1e-10)
    assert result.certificate == pytest.approx(expected.certificate, abs=1e-9)
    assert result.history["test_loss"].iloc[-1] == pytest.approx(expected.history["test_loss"].iloc[-1])
    assert "north" in (folder / "report.html").read_text()


def everything_listens_on_loopback(federation):
    listening = set()
    for name in federation.started:
        for process in federation.family(name):
            # The proxy's workers share its socket, and may run as another user.
            with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                listening |= {tuple(one.laddr) for one in process.net_connections() if one.status == "LISTEN"}
    assert listening == {("127.0.0.1", federation.port + offset) for offset in range(5)}
