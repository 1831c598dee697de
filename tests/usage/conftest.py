from tests.gateway.conftest import fake, serve  # noqa: F401
