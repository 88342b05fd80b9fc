"""fedpoint deploy init."""

import os
import runpy
import stat
import subprocess
import sys

import pytest
from command_line import refusal, run, run_json

import fedpoint as fp

pytest.importorskip("flwr")


def test_telemetry_is_off_when_a_look_at_a_signature_loads_flower():
    script = """
import inspect, fedpoint as fp
inspect.signature(fp.flower.server_app)
from flwr.supercore import telemetry
print(telemetry.FLWR_TELEMETRY_ENABLED)"""
    unset = {name: value for name, value in os.environ.items() if not name.startswith("FLWR_")}
    assert subprocess.check_output([sys.executable, "-c", script], env=unset, text=True) == "0\n"


def test_keys_are_private_and_each_site_has_only_its_own(tmp_path):
    folder = tmp_path / "new"
    assert run_json("deploy", "init", folder)["sites"] == ["site1", "site2", "site3"]
    secrets = [path for path in folder.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]
    assert sorted(str(path.relative_to(folder)) for path in secrets) == [
        "server/server.key",
        *(f"sites/site{number}/site.key" for number in (1, 2, 3)),
    ]
    assert {stat.S_IMODE(path.stat().st_mode) for path in secrets} == {0o600}
    assert len({path.read_bytes() for path in secrets}) == 4
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


def test_every_script_that_starts_flower_switches_off_its_calls_home(tmp_path):
    run_json("deploy", "init", tmp_path / "new")
    for script in ("server/start.sh", "server/flwr.sh", "sites/site1/start.sh"):
        text = (tmp_path / "new" / script).read_text()
        assert "export FLWR_TELEMETRY_ENABLED=0\n" in text
        assert "export FLWR_DISABLE_UPDATE_CHECK=1\n" in text
        assert "export FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1\n" in text
        assert "--insecure" not in text


@pytest.mark.parametrize(
    ("host", "listen", "address"),
    [
        ("localhost", "127.0.0.1:8443", "localhost:8443"),
        ("Fed.example.org", "0.0.0.0:8443", "fed.example.org:8443"),
        ("2001:db8::1", "[::]:8443", "[2001:db8::1]:8443"),
    ],
)
def test_only_the_proxy_faces_the_network(host, listen, address, tmp_path):
    folder = tmp_path / "new"
    run_json("deploy", "init", folder, "--host", host)
    assert f"listen {listen} ssl;" in (folder / "server/nginx.conf").read_text()
    assert "flower-superlink --host 127.0.0.1 " in (folder / "server/start.sh").read_text()
    assert f"--superlink '{address}'" in (folder / "sites/site2/start.sh").read_text()


def test_the_app_holds_the_options_and_users_text_stays_text(tmp_path):
    target = 'a"""b\'c\n{{ 1 }}\\ é'
    words = ["--target", target, "--drop", "x", "--drop", "y", "--site", "b", "--site", "A", "--lr", 0.5]
    run_json("deploy", "init", tmp_path / "new", *words, "--method", "fedavg", "--quorum", 1)
    job = runpy.run_path(str(tmp_path / "new/app/job.py"))["job"]
    assert job.table == fp.tabular.TableOptions(target=target, drop=["x", "y"])
    assert (job.method, job.sites, job.quorum, job.tolerance) == (fp.FedAvg(lr=0.5), ["A", "b"], 1, None)


def test_an_existing_folder_is_never_touched(tmp_path):
    assert "exists already" in refusal("deploy", "init", tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--site", "../up"], "cannot be called"),
        (["--site", "a", "--site", "A"], "same name"),
        (["--host", "example.org:443"], "no port"),
        (["--host", "a'; b"], "--host"),
        (["--host", "0.0.0.0"], "--host"),
        (["--port", 65_534], "--port"),
        (["--quorum", 4], "quorum"),
        (["--client-column", "hospital"], "one client"),
        (["--lr", 0.1], "LBFGS has no --lr"),
    ],
)
def test_a_mistake_writes_nothing(words, message, tmp_path):
    assert message in refusal("deploy", "init", tmp_path / "new", *words)
    assert not any(tmp_path.iterdir())


def test_without_flower_the_message_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "flwr", None)
    assert "pip install 'fedpoint[flower]'" in refusal("deploy", "init", tmp_path / "new")
    with pytest.raises(ImportError, match=r"fedpoint\[flower\]"):
        fp.flower.server_app(lambda config: None)
    assert run("deploy", "init", "--help").status == 0
