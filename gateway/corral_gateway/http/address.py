"""The address by which a client has reached us, as far as its request tells."""

from corral_gateway.http.exchange import Header, HttpExchange

_LONGEST_HOST = 260  # a DNS name and a port


def address_of(exchange: HttpExchange) -> str:
    """It is the client's text, so it may only be shown to that client."""
    (_, scheme), (_, host) = address_headers(exchange)
    return (b"%s://%s" % (scheme, host)).decode("latin-1")


def address_headers(exchange: HttpExchange) -> list[Header]:
    """The headers that tell the address to the next gateway."""

    def outermost(name: bytes) -> bytes:
        return exchange.headers.get(name, b"").partition(b",")[0].strip()

    scheme = outermost(b"x-forwarded-proto").lower()
    if scheme not in (b"http", b"https"):
        scheme = exchange.scope["scheme"].encode()
    host = outermost(b"x-forwarded-host") or exchange.headers.get(b"host")
    host = host or b"localhost:%d" % exchange.scope["server"][1]
    return [(b"x-forwarded-proto", scheme), (b"x-forwarded-host", host[:_LONGEST_HOST])]
