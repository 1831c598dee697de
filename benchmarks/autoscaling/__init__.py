"""The server-hours that scaling saves in a simulated day, and the waits that it adds."""
