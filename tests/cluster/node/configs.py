"""The config files and first objects of the node's components."""

import json
import resource
import subprocess
from pathlib import Path

from tests.cluster.node.layout import API_SERVICE_IP, DNS_IP, KUBECONFIG, NODE_IP, POD_CIDR, STATE

CA = STATE / "ca.crt"
# The components share one identity, as servers and as clients. Only Pods' rights are under test.
CERT = STATE / "node.crt"
KEY = STATE / "node.key"
CONTAINERD = STATE / "containerd.toml"
# Each serves one claim, and is not used again.
VOLUMES = [STATE / "volumes" / f"volume-{number}" for number in range(64)]
KUBELET = STATE / "kubelet.json"
COREFILE = STATE / "Corefile"


def write_certificates():
    ca_key = STATE / "ca.key"
    request = ["openssl", "req", "-x509", "-days", "2", "-noenc", "-newkey", "rsa:2048"]
    names = f"IP:{NODE_IP},IP:{API_SERVICE_IP},DNS:kubernetes.default.svc"
    authority = ["-subj", "/CN=test-ca", "-keyout", ca_key, "-out", CA]
    authority += ["-addext", "keyUsage=critical,keyCertSign"]
    node = ["-subj", "/O=system:masters/CN=admin", "-keyout", KEY, "-out", CERT, "-CA", CA, "-CAkey", ca_key]
    node += ["-addext", "basicConstraints=critical,CA:FALSE", "-addext", f"subjectAltName={names}"]
    node += ["-addext", "extendedKeyUsage=serverAuth,clientAuth"]
    for arguments in (authority, node):
        subprocess.run([*request, *arguments], check=True, capture_output=True)


def write_configs(pause_image):
    _write_json(KUBECONFIG, _kubeconfig())
    _write_json(KUBELET, _kubelet())
    _write_json(Path("/etc/cni/net.d/00-node.conflist"), _network())
    CONTAINERD.write_text(f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause_image}"
restrict_oom_score_adj = true  # lowering it takes CAP_SYS_RESOURCE, which sandboxes often lack
cni.bin_dir = "/usr/lib/cni"
""")
    COREFILE.write_text(f"""
.:53 {{
  bind {NODE_IP}
  errors
  kubernetes cluster.local in-addr.arpa {{
    kubeconfig "{KUBECONFIG}" node
  }}
}}
""")


def dns_service():
    """Leads the cluster's DNS address to CoreDNS, which runs on the node and not in a Pod."""
    ports = [{"name": protocol.lower(), "port": 53, "protocol": protocol} for protocol in ("UDP", "TCP")]
    metadata = {"name": "kube-dns", "namespace": "kube-system"}
    service = {"apiVersion": "v1", "kind": "Service", "metadata": metadata}
    service["spec"] = {"clusterIP": DNS_IP, "ports": ports}
    addresses = {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {**metadata, "labels": {"kubernetes.io/service-name": "kube-dns"}},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [NODE_IP]}],
        "ports": ports,
    }
    return {"apiVersion": "v1", "kind": "List", "items": [service, addresses]}


def _write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2, default=str))


def _kubeconfig():
    cluster = {"server": f"https://{NODE_IP}:6443", "certificate-authority": CA}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "node",
        "clusters": [{"name": "node", "cluster": cluster}],
        "users": [{"name": "node", "user": {"client-certificate": CERT, "client-key": KEY}}],
        "contexts": [{"name": "node", "context": {"cluster": "node", "user": "node"}}],
    }


def storage():
    """A default StorageClass and its volumes. They belong to root, as a new disk does."""
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    storage_class = {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": "local", "annotations": default},
        "provisioner": "kubernetes.io/no-provisioner",
        "volumeBindingMode": "WaitForFirstConsumer",
    }
    any_node = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
    spec = {
        "storageClassName": "local",
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "nodeAffinity": {"required": {"nodeSelectorTerms": [any_node]}},
    }
    volumes = [
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": folder.name},
            "spec": {**spec, "local": {"path": str(folder)}},
        }
        for folder in VOLUMES
    ]
    return [storage_class, *volumes]


def _kubelet():
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "authentication": {"x509": {"clientCAFile": CA}},
        "tlsCertFile": CERT,
        "tlsPrivateKeyFile": KEY,
        "clusterDNS": [DNS_IP],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "cgroupDriver": "cgroupfs",
        # The node is a guest: it changes no limit of the machine, and does not judge its disk or memory.
        "protectKernelDefaults": True,
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
        "imageGCHighThresholdPercent": 100,
        "evictionHard": dict.fromkeys(["memory.available", "nodefs.available", "imagefs.available"], "0%"),
    }


def _network():
    addresses = {"type": "host-local", "ranges": [[{"subnet": POD_CIDR}]], "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True, "ipam": addresses}
    return {"cniVersion": "1.0.0", "name": "node", "plugins": [bridge]}
