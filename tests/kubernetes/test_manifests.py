"""The shipped manifests and the image, on a real kubelet under containerd."""

import json

import pytest

from bpfstat.config.ranges import DEFAULT_SOCKET
from tests.harness.cache import run_command
from tests.monitoring import pods
from tests.monitoring.server import Prometheus
from tests.support.daemon import wait_until

from . import tools
from .node import DaemonPod, run_on_node, start_workload
from .workloads import IDLE_PROGRAMS, PINS

pytestmark = pytest.mark.timeout(1800)  # The first test also builds the image and boots the node.

AGENT, SERVICE = "pod:default/security", "pod:default/web"
SECCOMP_FILTER = "2"


def read_denials(cluster):
    return [line for line in run_on_node(cluster, "dmesg").splitlines() if "DENIED" in line]


def start_prometheus(cluster, **tls_config):
    """Start Prometheus with the job that the operator would generate from the PodMonitor."""
    monitor = cluster.get("--namespace=bpfstat", "podmonitor/bpfstat")["spec"]
    (endpoint,) = monitor["podMetricsEndpoints"]
    selector = ",".join(map("=".join, monitor["selector"]["matchLabels"].items()))
    discovery = {"role": "pod", "kubeconfig_file": str(cluster.kubeconfig)}
    port = ["__meta_kubernetes_pod_container_port_name"]
    key_names = {"sourceLabels": "source_labels", "targetLabel": "target_label"}
    tls_config["server_name"] = endpoint.get("tlsConfig", {}).get("serverName")
    job = {
        "job_name": "bpfstat",
        "scrape_interval": endpoint["interval"],
        "scrape_timeout": "10s",
        "scheme": endpoint.get("scheme", "http"),
        "tls_config": tls_config,
        "kubernetes_sd_configs": [discovery | {"selectors": [{"role": "pod", "label": selector}]}],
        "relabel_configs": [
            {"action": "keep", "source_labels": port, "regex": endpoint["port"]},
            *(
                {key_names.get(k, k): v for k, v in rule.items()}
                for rule in endpoint["relabelings"]
            ),
        ],
    }
    return Prometheus({}, [job], tools.fetch_prometheus())


def assert_healthy(pod):
    (container,) = pod.status["containerStatuses"]
    assert (container["ready"], container["restartCount"]) == (True, 0)


def assert_within_memory(pod):
    peak, limit = (int(pod.read_cgroup_file(f"memory.{name}")) for name in ("peak", "max"))
    print(f"The pod's memory peaked at {peak >> 20} MiB of {limit >> 20}.")
    assert peak < limit / 2


def assert_confined(pod, profile):
    collector, exporter = pod.read_process_statuses()
    for process in (collector, exporter):
        assert (process["Seccomp"], process["AppArmor"]) == (SECCOMP_FILTER, profile)
    assert exporter["PPid"] == collector["Pid"]
    assert "0" not in f"{exporter['Uid']} {exporter['Gid']} {exporter['Groups']}".split()
    assert {int(exporter[f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Amb")} == {0}
    assert exporter["NoNewPrivs"] == "1"


def assert_probes(pod, selector, *options):
    command = "stat", "-x,", "-e", "cpu-clock", "-b", selector, *options, "--", "sleep", "3"
    rows = [line.split(",") for line in pod.run(*command).splitlines()]
    assert any(float(row[0]) > 0 for row in rows if "cpu-clock" in row), rows


def test_the_image_is_at_most_150_mb(cluster_directory):
    size = (cluster_directory / "bpfstat.tar").stat().st_size
    print(f"The image takes {size / 1e6:.0f} MB, uncompressed.")
    assert size <= 150e6


def test_one_apply_exports_owners_attach_points_cpu_by_pod_and_maps(bare_cluster):
    before = read_denials(bare_cluster)
    pod = DaemonPod(bare_cluster, "no-operator")

    pod.wait_until("program_info", prog_name="raw_tp_entry", attached_to="tracepoint:sys_enter")
    pod.wait_until("program_info", prog_name="raw_tp_heavy", owner=AGENT)
    pod.wait_until(
        "program_info", prog_name="chain_entry", owner=PINS, attached_to="tcx:eth0:ingress"
    )
    pod.wait_until("program_info", prog_name="chain_callee", owner=PINS)
    pod.wait_until("map_info", map_name="tracing_.rodata", owner=AGENT)
    pod.wait_until("owner_memory_bytes", owner=PINS, part="maps")
    pod.wait_until("owner_cpu_seconds_total", owner=AGENT, part="programs")
    pod.wait_until("owner_cpu_seconds_total", owner=AGENT, part="hooks")
    pod.wait_until("owner_cpu_seconds_total", owner=AGENT, part="process")
    scrape = pod.wait_until("cgroup_cpu_seconds_total", cgroup=SERVICE, owner=AGENT)

    assert scrape.select("method_unavailable") + scrape.select("cgroups_unavailable") == []
    assert read_denials(bare_cluster) == before
    assert_confined(pod, "unconfined")
    assert_healthy(pod)


def test_prometheus_discovers_the_pod_and_records_cpu_by_cgroup_and_owner(cluster, keep):
    DaemonPod(cluster, "labels")
    prometheus = keep(start_prometheus(cluster))
    for query in (
        f'cgroup:bpfstat_cpu_seconds:rate5m{{instance="node", cgroup="{SERVICE}"}} > 0',
        f'owner:bpfstat_cpu_seconds:rate5m{{instance="node", owner="{AGENT}"}} > 0',
    ):
        wait_until(lambda query=query: prometheus.get_values(query), 300, 2)
    assert prometheus.get_values("min_over_time(up[10m])") == [1]
    assert prometheus.get_rule_errors() == []


def test_commands_run_in_the_pod_standalone_and_through_the_socket(cluster):
    pod = DaemonPod(cluster, "labels")
    pod.wait_until("cgroup_cpu_seconds_total", cgroup=SERVICE, owner=AGENT)
    assert "probe: counted 100 of 100 runs" in pod.run("doctor")
    assert_probes(pod, f"owner:{AGENT}", f"--socket={DEFAULT_SOCKET}")
    table = pod.run("top", "--by=cgroup", "-n1", "-I5000", f"--socket={DEFAULT_SOCKET}")
    assert any(SERVICE in line and AGENT in line for line in table.splitlines()), table
    assert_within_memory(pod)
    assert_healthy(pod)


def test_a_hung_exporter_is_killed_and_restarted(cluster):
    pod = DaemonPod(cluster, "base")
    collector, exporter = (status["Pid"] for status in pod.read_process_statuses())
    run_on_node(cluster, f"kill -STOP {exporter}")
    wait_until(lambda: "it has stopped answering" in pod.log, 120, 2)
    wait_until(lambda: exporter not in pod.list_pids(), 30, 2)
    assert collector in pod.list_pids()
    wait_until(lambda: len(pod.list_pids()) == 2, 30, 2)


def test_an_agent_with_more_names_than_the_cap_leaves_its_expensive_ones_visible(cluster):
    pod = DaemonPod(cluster, "labels")
    start_workload(cluster, "crowded")
    try:
        pod.wait_until("program_cpu_seconds_total", prog_name="tp_btf_heavy")
        pod.wait_until("program_info", prog_name="raw_tp_heavy", owner=AGENT)
        scrape = pod.wait_until(
            "owner_cpu_seconds_total", owner="pod:default/crowded", part="programs"
        )
        assert 0 < scrape.get_value("programs_over_cap") < IDLE_PROGRAMS
        assert len(scrape.samples) < 2000
        print(f"A scrape has {len(scrape.samples)} series.")
        assert_within_memory(pod)
        assert_healthy(pod)
    finally:
        cluster.run_kubectl("delete", "pod/crowded")


def test_with_tls_the_pod_stays_healthy_and_within_its_memory(cluster, keep, tmp_path):
    certificate, key = tmp_path / "tls.crt", tmp_path / "tls.key"
    run_command(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=bpfstat"),
        *("-addext", "subjectAltName=DNS:bpfstat", "-keyout", key, "-out", certificate),
    )
    cluster.run_kubectl("apply", "--filename", pods.DEPLOY / "kubernetes/base/namespace.yaml")
    files = (f"--from-file={source}" for source in (key, certificate, f"ca.crt={certificate}"))
    cluster.run_kubectl("--namespace=bpfstat", "create", "secret", "generic", "bpfstat-tls", *files)
    pod = DaemonPod(cluster, "tls")
    prometheus = keep(start_prometheus(cluster, ca_file=str(certificate)))

    # Four scrapes take longer than the three failed probes after which a pod is restarted.
    wait_until(lambda: sum(prometheus.get_values("count_over_time(up[10m])")) >= 4, 300, 2)
    assert prometheus.get_values("min_over_time(up[10m])") == [1]
    (target,) = prometheus.get("targets")["activeTargets"]
    assert target["scrapeUrl"].startswith("https://")
    assert prometheus.get_values(f'bpfstat_program_info{{owner="{AGENT}"}}')
    assert_healthy(pod)
    assert_within_memory(pod)


def test_the_base_measures_and_probes_under_the_default_apparmor_profile(cluster):
    before = read_denials(cluster)
    pod = DaemonPod(cluster, "base")
    pod.wait_until("program_cpu_seconds_total", prog_name="raw_tp_heavy")
    scrape = pod.wait_until("program_runs_total", prog_name="chain_entry")
    assert scrape.select("method_unavailable") == []
    assert scrape.select("map_memory_bytes", map_name="stages")
    assert_probes(pod, "raw_tp_entry")
    assert_confined(pod, "cri-containerd.apparmor.d (enforce)")
    assert read_denials(cluster) == before
    assert_healthy(pod)


def test_the_selinux_overlay_also_runs_on_a_node_without_selinux(cluster):
    DaemonPod(cluster, "selinux").wait_until("program_info", prog_name="raw_tp_entry", owner=AGENT)


def test_the_default_apparmor_profile_would_hide_the_owners(cluster):
    """`labels` needs its AppArmor exception, and the tests above can detect denials."""
    pod, before = DaemonPod(cluster, "labels"), read_denials(cluster)
    paths = "spec/containers/0/securityContext/appArmorProfile", "metadata/annotations"
    patch = json.dumps([{"op": "remove", "path": f"/spec/template/{path}"} for path in paths])
    pod.run_kubectl("patch", "daemonset/bpfstat", "--type=json", f"--patch={patch}")
    pod.wait_for_rollout()
    scrape = pod.wait_until("program_info", prog_name="chain_entry", owner=PINS)
    assert scrape.get_value("program_info", prog_name="raw_tp_entry", owner="")
    assert any('operation="ptrace"' in line for line in read_denials(cluster)[len(before) :])
