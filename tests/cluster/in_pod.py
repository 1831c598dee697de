"""Runs in the client Pod: makes the request on the first line of its input, and prints what comes back.

With a `pause`, it makes it again on a new connection until its input closes. It imports only the standard
library, to start quickly.
"""

import base64
import http.client
import json
import select
import sys
from urllib.parse import urlsplit


def tell(**event):
    print(json.dumps(event), flush=True)


def call(request):
    url = urlsplit(request["url"])
    connection = http.client.HTTPConnection(url.netloc, timeout=request["timeout"])
    try:
        body = base64.b64decode(request["body"]) or None
        target = f"{url.path}?{url.query}" if url.query else url.path
        connection.request(request["method"], target, body, request["headers"])
        response = connection.getresponse()
        tell(status=response.status, headers={name.lower(): value for name, value in response.getheaders()})
        while chunk := response.read1():
            tell(chunk=base64.b64encode(chunk).decode())
        tell(error=f"{response.length} bytes are missing" if response.length else None)
    except (OSError, http.client.HTTPException) as error:
        tell(error=repr(error))
    finally:
        connection.close()


if __name__ == "__main__":
    request = json.loads(sys.stdin.readline())
    call(request)
    while request["pause"] and not select.select([sys.stdin], [], [], request["pause"])[0]:
        call(request)
