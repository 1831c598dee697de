"""Sets the replicas of the workloads that endpoints name in `scale`."""
