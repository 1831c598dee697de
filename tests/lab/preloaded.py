"""What the fork server of `forking.py` imports: the libraries that every gateway imports as it starts."""

import gc
import sys

import corral_gateway.app.serve
import corral_gateway.cli  # noqa: F401

# Each fork imports these anew, as they hold what must differ between gateways, such as request ids.
for name in [name for name in sys.modules if name.partition(".")[0] == "corral_gateway"]:
    del sys.modules[name]
gc.collect()
gc.freeze()  # or a fork's first collection would copy every page
