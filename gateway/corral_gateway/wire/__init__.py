"""What goes over the wire: one module per dialect."""
