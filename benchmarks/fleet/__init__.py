"""The scheduler and its baselines on simulated servers and a virtual clock."""
