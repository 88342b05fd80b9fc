"""What a site keeps on disk between messages, each of which runs in a new process.

Every request has a ticket, and the state after answering it is saved under that ticket. The next request
names the ticket of the last reply that the server used. So state that the server never took up is never
read, and a server that goes back to its checkpoint takes the sites back with it.
"""

import re
from collections.abc import Collection
from pathlib import Path

from flwr.supercore.utils import get_flwr_home

from fedpoint.flower.faults import Fault
from fedpoint.flower.job import Config
from fedpoint.methods.protocol import State
from fedpoint.results import storage

_RUN_ID = re.compile(r"[0-9a-f]{32}")
_TICKET = re.compile(r"(\d+)-[0-9a-f]+")
_DIGEST = "data-digest"


class SiteState:
    def __init__(self, config: Config, run_id: str, site: int) -> None:
        if not _RUN_ID.fullmatch(run_id):
            raise Fault("malformed")
        parent = Path(config["state"]).expanduser() if "state" in config else get_flwr_home() / "fedpoint"
        self.folder = parent / f"{run_id}-{site:d}"
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def require_same_data(self, digest: str) -> None:
        """Control variates and the certificate hold for one set of rows. The digest stays at the site."""
        path = storage.locate(self.folder, _DIGEST)
        if not path.exists():
            self._write(_DIGEST, digest)
        elif path.read_text() != digest:
            raise Fault("changed data")

    def load(self, ticket: str) -> State:
        path = storage.locate(self.folder, _file_name(ticket))
        if not path.exists():
            raise Fault("lost state")
        return storage.read_tensors(path)

    def save(self, ticket: str, state: State, keep: Collection[str | None]) -> None:
        """Also delete what earlier rounds left, except for the tickets to `keep`."""
        self._write(_file_name(ticket), state)
        for path in self.folder.glob("*.safetensors"):
            if path.stem not in keep and _round_of(path.stem) < _round_of(ticket):
                path.unlink()

    def _write(self, name: str, content: str | State) -> None:
        writer = storage.Writer(self.folder)
        try:
            with writer.transaction("the site's state") as staging:
                if isinstance(content, str):
                    (staging / name).write_text(content)
                else:
                    storage.write_tensors(staging / name, content)
        finally:
            writer.close()


def _round_of(ticket: str) -> int:
    if (match := _TICKET.fullmatch(ticket)) is None:
        raise Fault("malformed")
    return int(match[1])


def _file_name(ticket: str) -> str:
    _round_of(ticket)
    return f"{ticket}.safetensors"
