#!/bin/busybox sh
# A guest's PID 1. It puts a temporary overlay on the shared root, and runs /.job/run.
set -e
/bin/busybox --install -s /bin
for module in /modules/*; do
    case $module in
    *-dummy.ko) insmod "$module" numdummies=0 ;;
    *) insmod "$module" ;;
    esac
done
ip link set lo up

mount_share() { mkdir -p "$2" && mount -t 9p -o "trans=virtio,msize=512000$3" "$1" "$2"; }
mount_new() { mkdir -p "/new$2" && mount -t "$1" "$1" "/new$2"; }

mount_share root /ro ,ro,cache=loose
mkdir /rw /new
mount -t tmpfs rw /rw
mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/ro,upperdir=/rw/upper,workdir=/rw/work root /new
mkdir -p /new/tmp /new/root
mount_share job /new/.job
cp /bin/busybox /new/busybox
[ ! -e /new/.job/checkout ] || mount_share checkout "/new$(cat /new/.job/checkout)" ,ro,cache=loose

if [ -e /new/.job/systemd ]; then
    # None of the host's services, mounts or container marks apply here.
    mount_new tmpfs /etc/systemd/system
    mount_new tmpfs /run
    : >/new/etc/fstab
    rm -f /new/.dockerenv
    cat >/new/etc/systemd/system/job.service <<UNIT
[Unit]
Wants=basic.target
After=basic.target
[Service]
ExecStart=/bin/sh /.job/run
IgnoreSIGPIPE=no
TasksMax=infinity
UNIT
    exec switch_root /new /lib/systemd/systemd --unit=job.service
fi

mount_new proc /proc
mount_new sysfs /sys
mount_new bpf /sys/fs/bpf
mount_new cgroup2 /sys/fs/cgroup
mount_new tracefs /sys/kernel/tracing
mount_new devtmpfs /dev
mount_new devpts /dev/pts
mount_new tmpfs /dev/shm
mount_new tmpfs /run
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
exec switch_root /new /bin/sh /.job/run
