"""What the servers have, and the names under which clients find it."""
