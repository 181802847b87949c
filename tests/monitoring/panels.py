"""The committed dashboards, and their queries as Grafana would send them."""

import json
from string import Template

from . import DEPLOY


def load_dashboards():
    return [json.loads(path.read_text()) for path in sorted(DEPLOY.glob("grafana/*.json"))]


def load_panels():
    """Return the panels by dashboard and title, as in `fleet/Runs`."""
    return {
        f"{dashboard['uid'].removeprefix('bpfstat-')}/{panel['title']}": panel
        for dashboard in load_dashboards()
        for panel in dashboard["panels"]
        if panel["type"] != "row"
    }


def substitute_variables(query, job=".+", program=""):
    windows = {"__rate_interval": "5m", "__range": "1h"}
    return Template(query).substitute(windows, job=job, instance=".+", program=program)


def get_queries(panel, **variables):
    return [substitute_variables(target["expr"], **variables) for target in panel["targets"]]


def list_all_queries(**variables):
    return {name: get_queries(panel, **variables) for name, panel in load_panels().items()}
