"""Where and when a request runs. Decisions only: no I/O and no clock."""
