"""What the replicas of a gateway share: slots, quotas, and what each has placed where."""
