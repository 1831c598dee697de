"""For each dialect that clients speak: a reader of its requests, and a writer of its replies."""
