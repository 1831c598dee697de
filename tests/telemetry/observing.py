"""Reading a gateway's series, log lines and spans."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.lab.processes import wait_for


def series(process):
    families = text_string_to_metric_families(process.metrics())
    return {(s.name, frozenset(s.labels.items())): s.value for family in families for s in family.samples}


def collected(collector):
    text = "".join(piece for family in collector.collect() for piece in family.text())
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def logged(gateway, count):
    """The request log, once it has this many lines."""

    def read():
        whole = gateway.log().split("\n")[:-1]
        found = [json.loads(line) for line in whole if line.startswith("{")]
        return found if len(found) >= count else None

    return wait_for(read, f"{count} log lines")


def attributes(holder):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in holder.attributes}


async def refuse_probes(request):
    """An `intercept` for a remote that answers only those who bring a credential."""
    if "Authorization" not in request.headers:
        return web.json_response({"error": "unauthorized"}, status=401)
    return None


class Collector(ThreadingHTTPServer):
    """Takes OTLP over HTTP."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.posts = []
        url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)

    @property
    def batches(self):
        exports = [ExportTraceServiceRequest.FromString(body) for _, _, body in [*self.posts]]
        return [batch for export in exports for batch in export.resource_spans]

    def spans(self, count=0):
        """By their start, once there are this many."""

        def read():
            return [span for batch in self.batches for scope in batch.scope_spans for span in scope.spans]

        wait_for(lambda: len(read()) >= count, f"{count} spans")
        return sorted(read(), key=lambda span: span.start_time_unix_nano)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.append((self.path, self.headers, body))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
