"""Creates the password of the chart's Valkey, so that the chart renders the same every time."""

import asyncio
import logging
import re
import secrets

from corral_operator.kube import SECRETS, Kube, KubeError, secret_entries, with_entries
from corral_operator.settings import MANAGED_LABELS

_CHECK_SECONDS = 2.0

logger = logging.getLogger(__name__)


async def ensure_valkey_password(kube: Kube, name: str) -> None:
    """Keeps a password in the Secret. Every replica runs this, so any can restore the one in use."""
    password = secrets.token_hex(32).encode()
    last_error = ""
    while True:
        try:
            password = await _stored(kube, name, password)
            usable = re.fullmatch(rb"[\w.~-]+", password)
            problem = "" if usable else "it goes into a URL, so use only letters, digits and . _ ~ -"
        except KubeError as error:
            problem = "" if error.status == 409 else str(error)  # 409: another replica was first
        if problem and problem != last_error:
            logger.error("Valkey's password in Secret %s: %s", name, problem)
        last_error = problem
        await asyncio.sleep(_CHECK_SECONDS)


async def _stored(kube: Kube, name: str, otherwise: bytes) -> bytes:
    secret = await kube.get(SECRETS, name) or {"metadata": {"name": name, "labels": MANAGED_LABELS}}
    data = secret_entries(secret)
    if data.get("password"):
        return data["password"]
    await kube.save(SECRETS, with_entries(secret, data | {"password": otherwise}))
    logger.info("Stored Valkey's password in Secret %s", name)
    return otherwise
