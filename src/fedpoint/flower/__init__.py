"""Run a method across separate organisations, on a Flower federation. It needs `fedpoint[flower]`.

job = fp.flower.Job(model=Net, method=fp.SAVIC(), data=load, sites=["north", "south"], rounds=50)
server = fp.flower.server_app(job)
client = fp.flower.client_app(job)
"""

from fedpoint.flower.apps import client_app, server_app
from fedpoint.flower.job import Job
from fedpoint.flower.table_job import TableJob

__all__ = ["Job", "TableJob", "client_app", "server_app"]
