"""The dashboards, manifests and Containerfile, as files."""

import json
import os
import re

import kubernetes_validate
import pytest
import yaml

from bpfstat import __version__
from bpfstat.cli.main import build_parser
from bpfstat.config.ranges import DEFAULT_SOCKET
from bpfstat.model.metrics import METRICS
from deploy.grafana import generate_dashboards
from tests.monitoring import DEPLOY, panels, pods
from tests.monitoring.promtool import load_rules


def test_the_committed_dashboards_are_the_generated_ones():
    committed = {path.name: path.read_text() for path in DEPLOY.glob("grafana/*.json")}
    assert committed == generate_dashboards(), "run: .venv/bin/python -m deploy.grafana"


def test_every_panel_has_a_description_and_uses_the_variables():
    for name, panel in panels.load_panels().items():
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"], name
        for target in panel["targets"]:
            assert target["datasource"]["uid"] == "${datasource}", name
            selector_count = target["expr"].count('{job=~"$job", instance=~"$instance"')
            assert selector_count == target["expr"].count("bpfstat_") > 0, name
            assert "prog_id" not in target["expr"], name


def test_queries_name_only_metrics_that_exist():
    queries = [rule["expr"] for rule in load_rules()]
    queries += [
        query for panel in panels.load_panels().values() for query in panels.get_queries(panel)
    ]
    metric_names = set(re.findall(r"(?<![\w:])bpfstat_\w+", " ".join(queries)))
    assert {name.removesuffix("_bucket") for name in metric_names} <= {
        metric.name for metric in METRICS
    }


def test_every_rate_spans_four_scrapes_at_the_shipped_intervals():
    def parse_seconds(duration):
        return int(duration[:-1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400}[duration[-1]]

    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    (endpoint,) = pods.build_resources("base")["PodMonitor"]["spec"]["podMetricsEndpoints"]
    scrape_seconds = max(
        map(parse_seconds, (config["global"]["scrape_interval"], endpoint["interval"]))
    )
    targets = [target for panel in panels.load_panels().values() for target in panel["targets"]]
    # Grafana's $__rate_interval is at least four of a query's minimum steps, or else of 15 s.
    assert min(parse_seconds(target.get("interval", "15s")) for target in targets) >= scrape_seconds
    windows = re.findall(
        r"\[(\d+\w)[]:]", " ".join(query["expr"] for query in targets + load_rules())
    )
    assert min(map(parse_seconds, windows)) >= 4 * scrape_seconds


@pytest.mark.parametrize("overlay", sorted(path.name for path in DEPLOY.glob("kubernetes/*")))
def test_the_manifests_conform_to_the_schemas(overlay):
    resources = pods.build_resources(overlay)
    for version in ("1.25" if overlay == "base" else "1.30", "1.37"):
        for kind in resources.keys() - {"PodMonitor"}:
            kubernetes_validate.validate(resources[kind], version, strict=True)


def test_the_overlays_change_only_the_intended_fields():
    labels, selinux, no_operator = map(pods.build_resources, ("labels", "selinux", "no-operator"))
    pod = selinux["DaemonSet"]["spec"]["template"]["spec"]
    assert pod.pop("securityContext") == {"seLinuxOptions": {"type": "spc_t"}}
    account = selinux.pop("ServiceAccount")["metadata"]
    assert selinux.pop("RoleBinding")["subjects"] == [{"kind": "ServiceAccount", **account}]
    assert pod.pop("serviceAccountName") == account["name"]
    assert selinux == labels

    labels["DaemonSet"]["spec"]["template"]["metadata"]["annotations"] |= {
        "prometheus.io/scrape": "true",
        "prometheus.io/port": str(pods.get_ports()["metrics"]),
    }
    del labels["PodMonitor"]
    assert no_operator == labels


def test_the_labels_overlay_repeats_the_capabilities_of_the_list_that_it_replaces():
    base, labels = (
        set(pods.get_container(name)["securityContext"]["capabilities"]["add"])
        for name in ("base", "labels")
    )
    assert base < labels


@pytest.mark.parametrize("overlay", ["base", "labels", "tls"])
def test_the_manifests_agree_with_each_other(overlay):
    resources, ports = pods.build_resources(overlay), pods.get_ports()
    template, monitor = resources["DaemonSet"]["spec"]["template"], resources["PodMonitor"]
    (container,) = template["spec"]["containers"]
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert monitor["metadata"]["namespace"] == resources["DaemonSet"]["metadata"]["namespace"]
    assert monitor["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]
    assert container["image"].endswith(f":{__version__}")
    assert container["securityContext"]["capabilities"]["drop"] == ["ALL"]
    assert not container["securityContext"].get("privileged")
    (writable,) = (mount for mount in container["volumeMounts"] if not mount.get("readOnly"))
    assert writable["mountPath"] == os.path.dirname(DEFAULT_SOCKET)

    args = build_parser().parse_args(container["args"])
    assert (args.web_listen_address, args.group_by) == ([f":{ports[endpoint['port']]}"], "name")
    assert (endpoint.get("scheme") == "https") == bool(args.web_config_file)
    for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert args.web_health_address == f":{ports[container[kind]['httpGet']['port']]}"


@pytest.mark.parametrize("overlay", sorted(path.name for path in DEPLOY.glob("kubernetes/*")))
def test_every_pod_can_open_perf_events_and_map_their_rings(overlay):
    (container,) = pods.build_resources(overlay)["DaemonSet"]["spec"]["template"]["spec"][
        "containers"
    ]
    capabilities = container["securityContext"]["capabilities"]["add"]
    assert {"PERFMON", "IPC_LOCK"} <= set(capabilities)


def test_the_unit_does_not_limit_perf_rings():
    assert "\nLimitMEMLOCK=infinity\n" in (DEPLOY.parent / "systemd/bpfstat.service").read_text()


def test_the_image_copies_what_exists_and_starts_the_daemon():
    text = (DEPLOY.parent / "Containerfile").read_text()
    copied_paths = [
        path for line in re.findall(r"^COPY ([^-].*)", text, re.M) for path in line.split()[:-1]
    ]
    assert "pyproject.toml" in copied_paths
    assert [path for path in copied_paths if not (DEPLOY.parent / path).exists()] == []
    command = json.loads(re.search(r"^CMD (.*)", text, re.M)[1])
    assert build_parser().parse_args(command).subcommand == "serve"
