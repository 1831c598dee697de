from tests.gateway.conftest import fake, serve  # noqa: F401
from tests.sessions.storage import open_storage, open_store, postgres, store, url  # noqa: F401
