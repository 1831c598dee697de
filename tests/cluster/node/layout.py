"""Where the node keeps its files, and the addresses inside it."""

from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]
HOME = ROOT / ".tools" / "cluster"
DEBIAN = HOME / "debian"
PACKAGES = DEBIAN / "packages"
LOGS = HOME / "logs"  # kept after a run
STATE = HOME / "state"  # deleted after a run
KUBECONFIG = STATE / "kubeconfig"
READY = STATE / "ready"
API_PID = STATE / "apiserver.pid"
API_STOPPED = STATE / "apiserver.stopped"  # while this exists, a killed API server stays down

NODE_NAME = "node"
NODE_IP = "10.244.0.1"
POD_CIDR = "10.244.0.0/24"
SERVICE_CIDR = "10.96.0.0/24"
API_SERVICE_IP = "10.96.0.1"
DNS_IP = "10.96.0.10"
