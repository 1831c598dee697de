"""Whether a gateway's memory stays level over many requests that end in every way."""
