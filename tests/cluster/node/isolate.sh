#!/bin/bash
# Usage: isolate.sh COMMAND...
# Runs as the first process of new namespaces, from the checkout's root. Gives them the files, cgroups
# and network of a node, none of which reach the machine, then hands over to COMMAND.
set -euo pipefail
if [[ $$ != 1 ]]; then
  echo "This script rearranges mounts. Only scripts/test-cluster may start it." >&2
  exit 1
fi

# Files. Paths are relative to the checkout because mount options cannot hold every character.
files=$STATE/files
mkdir -p "$files"/{etc,usr}/{upper,work} "$files"/{lib,log}
mount -t overlay overlay -o "lowerdir=$PACKAGES/usr:/usr,upperdir=$files/usr/upper,workdir=$files/usr/work" /usr
mount -t overlay overlay -o "lowerdir=/etc,upperdir=$files/etc/upper,workdir=$files/etc/work" /etc
mount --no-canonicalize --bind "$files/lib" /var/lib
mount --no-canonicalize --bind "$files/log" /var/log
mount -t tmpfs tmpfs /run
mkdir /run/lock
# The checkout may lie under one of those.
mkdir -p "$PWD"
mount --no-canonicalize --rbind . "$PWD"
mount --bind /dev/null /dev/kmsg

# Cgroups. Mounted again from inside our cgroup namespace, each hierarchy shows only our subtree.
umount --recursive /sys
mount -t sysfs sysfs /sys
mount -o remount,bind,ro /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
while IFS=: read -r _ controllers _; do
  case $controllers in
    "") type=cgroup2 options=rw folder=unified ;;
    name=*) type=cgroup options=none,$controllers folder=${controllers#name=} ;;
    *) type=cgroup options=$controllers folder=$controllers ;;
  esac
  mkdir "/sys/fs/cgroup/$folder"
  mount -t "$type" -o "$options" cgroup "/sys/fs/cgroup/$folder"
done </proc/self/cgroup

# Kernel settings. Only net.* is ours to change; the kubelet reads the others it insists on from stand-ins.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
while read -r setting value; do
  echo "$value" >"/run/${setting//\//.}"
  mount --bind "/run/${setting//\//.}" "/proc/sys/$setting"
done <<'SETTINGS'
kernel/keys/root_maxbytes 25000000
kernel/keys/root_maxkeys 1000000
kernel/panic 10
kernel/panic_on_oops 1
vm/overcommit_memory 1
vm/panic_on_oom 0
SETTINGS
# unshare made every mount private, so this shares them with Pods and not with the machine.
mount --make-rshared /

# Network: one bridge and no default route.
hostname "$NODE_NAME"
rm -f /etc/hosts /etc/resolv.conf
printf '127.0.0.1 localhost\n%s %s\n' "$NODE_IP" "$NODE_NAME" >/etc/hosts
echo "nameserver $DNS_IP" >/etc/resolv.conf
ip link set lo up
# Left to itself, a bridge changes its hardware address as Pods come and go.
ip link add cni0 address 02:00:00:00:00:01 up type bridge
ip address add "$NODE_IP/24" dev cni0
ip route add "$SERVICE_CIDR" dev cni0
echo 1 >/proc/sys/net/ipv4/ip_forward
echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables

exec catatonit -- "$@"
