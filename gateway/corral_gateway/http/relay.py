"""The routes that run a model: an HTTP request becomes a job, and the job's frames become the reply."""

from corral_gateway.access.quota import Balance, rate_headers
from corral_gateway.http.exchange import Header, HttpExchange
from corral_gateway.inference.core import Inference
from corral_gateway.inference.job import Outcome, Placement, Sink, timeouts_of
from corral_gateway.inventory.catalog import ServedModel
from corral_gateway.wire.dialect import Operation
from corral_pool.snapshot import Limits


class ExchangeSink(Sink):
    """The sink of a job for an HTTP request: the client sees its quota, and the record has the outcome."""

    def __init__(self, exchange: HttpExchange) -> None:
        self._exchange = exchange

    def show_balance(self, limits: Limits, balance: Balance) -> None:
        # A chat turn can run several jobs, and shows the balance after the latest.
        others = [
            header for header in self._exchange.reply_headers if not header[0].startswith(b"x-ratelimit-")
        ]
        self._exchange.reply_headers = others + rate_headers(limits, balance)

    def waiting(self, served_model: ServedModel) -> None:
        self._exchange.model, self._exchange.placement = served_model.name, None

    def placed(self, placement: Placement) -> None:
        self._exchange.placement = placement

    def finish(self, outcome: Outcome) -> None:
        self._exchange.model, self._exchange.placement = "", None
        self._exchange.outcomes.append(outcome)


class _StreamSink(ExchangeSink):
    """Passes frames to the client as they are."""

    def __init__(self, exchange: HttpExchange, stream_type: bytes) -> None:
        self._exchange = exchange
        self._stream_type = stream_type
        self.write_now = exchange.transport.write_chunk  # type: ignore[method-assign, assignment]

    def start(self, placement: Placement, raw_type: bytes | None) -> None:
        if not self._exchange.status:
            self._exchange.start(raw_type or self._stream_type, _placement_headers(placement))
            self._exchange.between_frames = raw_type is None  # only a cut connection shows that audio broke

    async def keep_alive(self, placement: Placement, frames: bytes) -> None:
        self.start(placement, None)
        await self._exchange.write(frames)

    async def write(self, frames: bytes) -> None:
        await self._exchange.write(frames)

    def finish(self, outcome: Outcome) -> None:
        super().finish(outcome)
        if outcome.placement and not self._exchange.status:
            self._exchange.reply_headers += _placement_headers(outcome.placement)


async def relay(inference: Inference, exchange: HttpExchange, operation: Operation, body_limit: int) -> None:
    job = await inference.prepare(
        operation,
        await exchange.read_body(body_limit),
        exchange.headers.get(b"content-type", b""),
        exchange.caller,
        exchange.upstream_headers,
        exchange.trace,
    )
    exchange.release_body()  # the core counts it again if the job must wait
    exchange.transport.write_timeout = timeouts_of(job.served_model).idle
    outcome = await inference.run(job, _StreamSink(exchange, operation.dialect.stream_type))
    del job  # with its body, which a client that is slow to read would keep
    if outcome.error is not None:
        await exchange.send_error(outcome.error)
    elif exchange.status:
        await exchange.write(outcome.tail, last=True)
    else:
        await exchange.reply(200, outcome.content_type or operation.dialect.json_type, outcome.tail)


def _placement_headers(placement: Placement) -> list[Header]:
    headers = [(b"x-corral-endpoint", placement.target.server.title.encode())]
    if placement.reason:
        headers.append((b"x-corral-reason", placement.reason.encode()))
    if placement.context:
        headers.append((b"x-corral-context", b"%d" % placement.context))
    if placement.truncated:
        headers.append((b"x-corral-truncated", b"true"))
    return headers
