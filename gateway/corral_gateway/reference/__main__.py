"""Prints openapi.yaml."""

import sys

from corral_gateway.reference.document import as_yaml

sys.stdout.buffer.write(as_yaml().encode())
