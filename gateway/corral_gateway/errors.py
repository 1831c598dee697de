"""The ways in which a request ends badly, laid out by what can be done about each."""

from typing import Literal, Self

# What became of a stream that stopped short. docs/metrics.md explains each.
ResumeOutcome = Literal[
    "resumed",
    "grown",
    "format",
    "tool_call",
    "template",
    "unsupported",
    "limit",
    "no_server",
    "failed",
    "left",
]


class GatewayError(Exception):
    """An error for the client. The dialect of its route gives it a shape."""

    kind = ""  # how a server failed, for the request log

    def __init__(
        self,
        status: int,
        message: str,
        *,
        retry_after: int | None = None,
        body: bytes | None = None,
        content_type: bytes | None = None,
        cause: str = "",
        kind: str = "",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.retry_after = retry_after
        self.cause = cause  # the label in metrics, where the status does not tell
        self.kind = kind or self.kind
        self.body = body  # a server's own error, kept when it is in the client's dialect
        self.content_type = content_type  # of the reply, if it is not the dialect's

    def detached(self) -> Self:
        """This error without its traceback. Call it before keeping one.

        A traceback holds every frame that it passed, and so the request's body. If one of those frames can
        reach the error, only the cycle collector would free them.
        """
        error: BaseException | None = self
        while error is not None:
            earlier = error.__context__
            error.__traceback__ = error.__context__ = error.__cause__ = None
            error = earlier
        return self


class UnknownModel(GatewayError):
    """The pool has no model of this name, or none that the caller may use."""

    def __init__(self, model: str) -> None:
        super().__init__(404, f"model '{model}' not found", cause="unknown_model")
        self.model = model


class PromptTooLong(GatewayError):
    """No server can read the whole prompt. Each dialect says so in the words that its clients compact on."""

    def __init__(self, tokens: int, limit: int) -> None:
        message = f"the input length exceeds the context length: {tokens} tokens > {limit} maximum"
        super().__init__(400, message, cause="prompt_too_long")
        self.tokens, self.limit = tokens, limit


class UpstreamError(GatewayError):
    """The server failed. Another may succeed, as long as the client has had no byte."""

    kind = "server_error"


class Unreachable(UpstreamError):
    """The request did not reach the server."""

    kind = "server_unreachable"


class ConnectionLost(UpstreamError):
    """The connection to the server ended before the answer did."""

    kind = "connection_lost"


class UpstreamTimeout(UpstreamError):
    """The server missed a deadline."""

    kind = "server_timeout"


class Unsupported(UpstreamError):
    """The server is sound, but has no such route or model."""

    kind = "server_unsupported"


class CannotResume(GatewayError):
    """No way to continue an answer is provably right. The client gets the error that cut the answer."""

    def __init__(self, outcome: ResumeOutcome, why: str) -> None:
        super().__init__(502, why)
        self.outcome: ResumeOutcome = outcome


class Aborted(GatewayError):
    """The request was ended from outside: its client left or stopped reading, or the gateway shut down."""


def client_left() -> Aborted:
    return Aborted(499, "the client left")


def internal_error() -> GatewayError:
    return GatewayError(500, "internal error in the gateway")
