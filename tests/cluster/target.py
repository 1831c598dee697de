"""What scripts/test-cluster tells the tests. They never look for a cluster themselves."""

import json
import os
from dataclasses import asdict, dataclass

VARIABLE = "CLUSTER_TEST_TARGET"


@dataclass(frozen=True)
class Target:
    kubeconfig: str
    image: str
    ollama_image: str
    valkey_image: str
    disposable: bool = False  # true: the cluster is ours, so a test may delete what all namespaces share
    earlier_image: str | None = None  # only in a cluster of ours, and if the checkout has the history

    def as_environment(self):
        return {VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls):
        return cls(**json.loads(os.environ[VARIABLE])) if VARIABLE in os.environ else None
