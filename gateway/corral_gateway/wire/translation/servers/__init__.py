"""For each dialect that servers speak: a writer of its requests, and a reader of its replies."""
