"""The ways in which a request ends badly, laid out by what can be done about each."""


class GatewayError(Exception):
    """The answer for the client. Its dialect gives it a shape."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        retry_after: int | None = None,
        body: bytes | None = None,
        cause: str = "",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.retry_after = retry_after
        self.cause = cause  # for metrics, where the status does not tell
        self.body = body  # a server's own error, kept when it is in the client's dialect


class UpstreamError(GatewayError):
    """The server failed. Another may succeed, as long as the client has had no byte."""


class Unreachable(UpstreamError):
    """The request did not get there."""


class ConnectionLost(UpstreamError):
    """The connection ended before the answer did."""


class UpstreamTimeout(UpstreamError):
    """A deadline passed."""


class Unsupported(UpstreamError):
    """The server is sound, but has no such route or model."""


class ClientLeft(GatewayError):
    def __init__(self) -> None:
        super().__init__(499, "the client left")
