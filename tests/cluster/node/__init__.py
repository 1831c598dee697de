"""A real one-node Kubernetes cluster in Linux namespaces of its own, with no route out."""
