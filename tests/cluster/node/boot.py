"""Starts the node's components, inside its namespaces. Usage: boot PAUSE_IMAGE PAUSE_ARCHIVE

It ends when its standard input closes, and the kernel then ends all the rest. So the node cannot
outlive the program that started it, however that one dies.
"""

import json
import subprocess
import sys

from tests.cluster.node import configs
from tests.cluster.node.configs import CA, CERT, KEY
from tests.cluster.node.layout import (
    API_PID,
    API_STOPPED,
    KUBECONFIG,
    LOGS,
    NODE_IP,
    NODE_NAME,
    POD_CIDR,
    READY,
    SERVICE_CIDR,
    STATE,
)
from tests.lab.processes import wait_for

ETCD = "http://127.0.0.1:2379"
AS_ADMIN = f"--kubeconfig={KUBECONFIG}"

# Starts the API server again after a test has stopped it. Any other exit is final.
_REVIVE = """
pid=$1 stopped=$2; shift 2
while true; do
  "$@" & echo $! >"$pid"; wait $!
  [ -e "$stopped" ] || exit 1
  while [ -e "$stopped" ]; do sleep 0.2; done
done
"""

running = []


def start(*command, under=()):
    with (LOGS / f"{command[0]}.log").open("w") as log:
        command = (*under, *command)
        running.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=STATE))


def wait_until(what, *command):
    def succeeds():
        for process in running:
            if process.poll() is not None:
                sys.exit(f"{process.args[0]} exited with {process.returncode}")
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    wait_for(succeeds, what, timeout=180)


def start_control_plane():
    start("etcd", "--data-dir=etcd", "--experimental-watch-progress-notify-interval=1s")
    start(
        "kube-apiserver",
        f"--etcd-servers={ETCD}",
        f"--bind-address={NODE_IP}",
        f"--advertise-address={NODE_IP}",
        f"--tls-cert-file={CERT}",
        f"--tls-private-key-file={KEY}",
        f"--client-ca-file={CA}",
        "--authorization-mode=RBAC",
        f"--service-cluster-ip-range={SERVICE_CIDR}",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={KEY}",
        f"--service-account-signing-key-file={KEY}",
        f"--kubelet-client-certificate={CERT}",
        f"--kubelet-client-key={KEY}",
        f"--kubelet-certificate-authority={CA}",
        "--kubelet-preferred-address-types=InternalIP",
        "--feature-gates=WatchList=false",  # it needs a newer etcd
        under=("sh", "-c", _REVIVE, "sh", API_PID, API_STOPPED),
    )
    wait_until("the API server", "kubectl", AS_ADMIN, "get", "--raw=/readyz")
    alone = [AS_ADMIN, "--leader-elect=false", "--secure-port=0"]
    start(
        "kube-controller-manager",
        *alone,
        f"--root-ca-file={CA}",
        f"--service-account-private-key-file={KEY}",
        # After an outage of the API server, its watches take up to a minute to come back. With the
        # default of 50 s it would miss the node's heartbeats, and mark every Pod unready.
        "--node-monitor-grace-period=24h",
    )
    start("kube-scheduler", *alone)


def start_kubelet(pause_archive):
    wait_until("containerd", "ctr", "--namespace=k8s.io", "images", "import", pause_archive)
    start("kubelet", AS_ADMIN, f"--config={configs.KUBELET}", f"--node-ip={NODE_IP}")
    wait_until("the kubelet", "kubectl", AS_ADMIN, "wait", "--for=condition=Ready", f"node/{NODE_NAME}")


def start_networking():
    start(
        "kube-proxy",
        AS_ADMIN,
        f"--cluster-cidr={POD_CIDR}",
        "--conntrack-max-per-core=0",
        "--oom-score-adj=0",
    )
    start("coredns", "-conf", configs.COREFILE)
    service = json.dumps(configs.dns_service())
    subprocess.run(["kubectl", AS_ADMIN, "create", "--filename=-"], input=service, text=True, check=True)
    wait_until("DNS", "getent", "ahostsv4", "kubernetes.default.svc.cluster.local.")


def offer_volumes():
    for folder in configs.VOLUMES:
        folder.mkdir(parents=True)
    items = json.dumps({"apiVersion": "v1", "kind": "List", "items": configs.storage()})
    subprocess.run(["kubectl", AS_ADMIN, "create", "--filename=-"], input=items, text=True, check=True)


def main(pause_image, pause_archive):
    configs.write_certificates()
    configs.write_configs(pause_image)
    start("containerd", f"--config={configs.CONTAINERD}")
    start_control_plane()
    start_kubelet(pause_archive)
    start_networking()
    offer_volumes()
    wait_until("the controllers", "kubectl", AS_ADMIN, "get", "serviceaccount/default")
    READY.touch()
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
