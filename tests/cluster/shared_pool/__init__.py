"""Tests that leave the pool as they found it, and so share one."""
