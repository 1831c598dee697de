"""What each feature costs the gateway through each interface, and how long it stalls other streams."""
