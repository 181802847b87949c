import pytest

from tests.monitoring import pods

from . import cluster as clusters
from . import image
from .node import start_pod, start_workload

# A stub of the Prometheus operator's CRD, which validates no field.
POD_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: podmonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PodMonitor, plural: podmonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


@pytest.fixture(scope="session")
def cluster_directory(tmp_path_factory):
    """Return the directory of the images, and later of the cluster's state and logs."""
    directory = tmp_path_factory.mktemp("cluster")
    (container,) = pods.build_resources("base")["DaemonSet"]["spec"]["template"]["spec"][
        "containers"
    ]
    image.build_bpfstat(container["image"], directory / "bpfstat.tar")
    image.build_busybox(directory / "busybox.tar")
    return directory


@pytest.fixture(scope="session")
def bare_cluster(cluster_directory):
    """Return a cluster with two agents and a service, but without the Prometheus operator."""
    with clusters.start_cluster(cluster_directory) as cluster:
        start_pod(cluster, "shell", "sleep", "inf", hostPID=True)
        start_workload(cluster, "network", hostNetwork=True)
        start_workload(cluster, "security")
        start_workload(cluster, "web")
        yield cluster


@pytest.fixture
def cluster(bare_cluster):
    """Return the same cluster, which has PodMonitors for the duration of the test."""
    bare_cluster.run_kubectl("apply", "--filename=-", stdin=POD_MONITORS)
    bare_cluster.run_kubectl("wait", "--for=condition=Established", "crd", "--all")
    yield bare_cluster
    for command in ("describe pods", "logs daemonset/bpfstat"):  # pytest shows these on failure.
        print(bare_cluster.run("--namespace=bpfstat", *command.split()).stdout)
    bare_cluster.run_kubectl("delete", "crd", "--all")
