#!/bin/sh
# Usage: node.sh DIRECTORY KUBELET PACKAGE_TREE...
# Configures a guest as a node, as kubeadm would. DIRECTORY has the kubeconfig and the images.
set -eu
directory=$1 kubelet=$2
shift 2
[ -n "${BPFSTAT_GUEST:-}" ] || { echo "$0 must run in a guest" >&2; exit 1; }

hostname node
ip address add 192.0.2.2/24 dev eth0
ip link set eth0 up
ip route add default via 192.0.2.1
echo 1 >/proc/sys/net/ipv4/ip_forward
: >/etc/resolv.conf

for tree; do
    PATH=$tree/usr/bin:$tree/usr/sbin:$PATH
    for part in etc/apparmor.d sbin/apparmor_parser usr/lib/cni; do
        [ ! -e "$tree/$part" ] || { rm -rf "/$part" && ln -s "$tree/$part" "/$part"; }
    done
done
# An overlay cannot hold the layers of another.
for state in /var/lib/containerd /var/lib/kubelet /var/log/pods; do
    mkdir -p $state && mount -t tmpfs state $state
done

mkdir -p /etc/containerd /etc/cni/net.d
cat >/etc/containerd/config.toml <<EOF
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/busybox:test"
cni.bin_dir = "/usr/lib/cni"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.options.SystemdCgroup = true
EOF
cat >/etc/cni/net.d/pods.conflist <<EOF
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam":
  {"type": "host-local", "subnet": "198.51.100.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
EOF
cat >/etc/kubelet.yaml <<EOF
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: systemd
localStorageCapacityIsolation: false
makeIPTablesUtilChains: false
EOF

systemd-run --scope --unit=containerd containerd >/.job/containerd 2>&1 &
for archive in "$directory"/*.tar; do
    ctr --connect-timeout 120s --namespace k8s.io images import "$archive"
done
exec "$kubelet" --config /etc/kubelet.yaml --kubeconfig "$directory/kubeconfig" --node-ip 192.0.2.2
