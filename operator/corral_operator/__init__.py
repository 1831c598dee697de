"""The Kubernetes side: watch resources, deliver the snapshot, report status."""
