"""The folder that `fedpoint deploy init` writes: an app, the server's files, and a folder for each site."""

import ipaddress
import os
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import jinja2

from fedpoint.errors import InputError, check_count, check_number
from fedpoint.flower import keys
from fedpoint.flower.apps import SWITCHES
from fedpoint.flower.table_job import TableJob

FLEET_ROUTES = (
    *("activate-node", "deactivate-node", "send-node-heartbeat", "get-run", "get-fab"),
    *("pull-messages", "push-messages", "pull-object", "push-object", "confirm-message-received"),
)
"""All that a registered site calls."""

_HOST_NAME = re.compile(
    r"(?=.{1,253}$)([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?\.)*[a-z]([a-z0-9-]{0,61}[a-z0-9])?"
)
_PRIVATE, _PLAIN, _SCRIPT = 0o600, 0o644, 0o755


def write_deployment(folder: Path, job: TableJob, steps: Mapping[str, Any], host: str, port: int) -> None:
    """`steps` are the arguments that the job's method was made with.

    The proxy listens on `port`. The next ones are taken on loopback: by the SuperLink, then by each site.
    """
    check_count("--port", port)
    check_number("--port", port, most=65_534 - len(job.sites))
    files = _files(job, steps, host.lower(), port)
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        folder.mkdir(mode=0o700)
    except FileExistsError:
        raise InputError(f"{folder} exists already, and may hold keys. Name a new folder.") from None
    for name, (content, mode) in files.items():
        for parent in reversed(Path(name).parents):
            (folder / parent).mkdir(mode=0o700, exist_ok=True)
        with os.fdopen(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)


def _files(job: TableJob, steps: Mapping[str, Any], host: str, port: int) -> dict[str, tuple[bytes, int]]:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedpoint.flower"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["repr"] = repr
    table = {
        field.name: value
        for field in fields(job.table)
        if (value := getattr(job.table, field.name)) != field.default
    }
    address, listen = _addresses(host, port)
    environment.globals |= {
        "job": job,
        "table": _arguments(table),
        "method": f"{type(job.method).__name__}({_arguments(steps)})",
        "address": address,
        "listen": listen,
        "link_port": port + 1,
        "routes": FLEET_ROUTES,
        "switches": SWITCHES,
    }

    def filled(path: str, **values: Any) -> tuple[bytes, int]:
        text = environment.get_template(f"{path}.jinja").render(values)
        return text.encode(), _SCRIPT if text.startswith("#!") else _PLAIN

    tls = keys.new_tls(host)
    server = (f"server/{name}" for name in ("start.sh", "register.sh", "run.sh", "flwr.sh", "nginx.conf"))
    files = {path: filled(path) for path in ("README.md", "app/pyproject.toml", "app/job.py", *server)} | {
        ".gitignore": (b"/server/\n/sites/\n", _PLAIN),
        "server/ca.crt": (tls.authority, _PLAIN),
        "server/server.crt": (tls.certificate, _PLAIN),
        "server/server.key": (tls.key, _PRIVATE),
    }
    for number, name in enumerate(job.sites):
        private, public = keys.new_site_key()
        files |= {
            f"server/sites/{name}.pub": (public, _PLAIN),
            f"sites/{name}/ca.crt": (tls.authority, _PLAIN),
            f"sites/{name}/site.key": (private, _PRIVATE),
            f"sites/{name}/site.toml": filled("site/site.toml"),
            f"sites/{name}/start.sh": filled("site/start.sh", name=name, node_port=port + 2 + number),
        }
    return files


def _arguments(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def _addresses(host: str, port: int) -> tuple[str, str]:
    """What sites connect to, and what the proxy listens on: loopback alone, if the host is this machine."""
    if _HOST_NAME.fullmatch(host):
        return f"{host}:{port}", f"{'127.0.0.1' if host == 'localhost' else '0.0.0.0'}:{port}"
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        ip = None
    if ip is None or ip.is_unspecified or "%" in host:
        raise InputError(f"--host must be the server's name or IP address, with no port, not {host!r}.")
    address, anywhere = (
        (f"[{ip}]:{port}", f"[::]:{port}") if ip.version == 6 else (f"{ip}:{port}", f"0.0.0.0:{port}")
    )
    return address, address if ip.is_loopback else anywhere
