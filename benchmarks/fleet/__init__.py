"""The scheduler and four baselines on simulated servers and a virtual clock."""
