"""A job as Flower's two apps."""

import importlib.util
import os
from collections.abc import Callable

lazy from flwr.app import Context, Message, RecordDict
lazy from flwr.clientapp import ClientApp
lazy from flwr.serverapp import Grid, ServerApp

from fedpoint.errors import InputError
from fedpoint.flower.job import BaseJob, Config
lazy from fedpoint.flower import site, wire
lazy from fedpoint.flower.server import serve

type JobSource = BaseJob | Callable[[Config], BaseJob]

SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
"""Without these, Flower calls its makers' hosts and installs packages as it runs."""

# Flower reads them as it loads, which even a look at a signature below brings about.
for name, value in SWITCHES.items():
    os.environ.setdefault(name, value)


def require_flower() -> None:
    if importlib.util.find_spec("flwr") is None:
        raise ImportError("Deployment needs Flower. Install it with: pip install 'fedpoint[flower]'")


def server_app(job: JobSource) -> ServerApp:
    """The app that runs the rounds and writes the run folder. `job` may be a function of the run config."""
    require_flower()
    app, make_job = ServerApp(), _as_function(job)

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        serve(make_job(context.run_config), grid)

    return app


def client_app(job: JobSource) -> ClientApp:
    """The app that answers the server at each site. `job` may be a function of the run config."""
    require_flower()
    app, make_job = ClientApp(), _as_function(job)

    @app.train()
    def handle(message: Message, context: Context) -> Message:
        def answer() -> RecordDict:
            request = wire.decode(message.content)
            return wire.encode(site.answer(make_job(context.run_config), context.node_config, request))

        return Message(site.discreetly(answer), reply_to=message)

    return app


def _as_function(job: JobSource) -> Callable[[Config], BaseJob]:
    if isinstance(job, BaseJob):
        return lambda config: job
    if not callable(job):
        raise InputError(f"Give a fp.flower.Job, a TableJob or a function that makes one, not {job!r}.")
    return job
