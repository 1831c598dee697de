"""API keys: makes the first one, once, and says when a key Secret is unusable.

A Secret has no status, and a deleted one leaves no trace, so a ConfigMap remembers both matters.
"""

import json
import logging
import secrets
from collections.abc import Iterable

from corral_operator.conditions import Reason, describe
from corral_operator.events import Event, post_event
from corral_operator.kube import CONFIG_MAPS, SECRETS, Kube, KubeError, Manifest
from corral_operator.settings import MANAGED_LABELS, Settings
from corral_pool.resources import KEY_SECRET, SECRET_LABEL
from corral_pool.verdicts import Verdict

_ISSUED = "first-key-issued"
_BAD_KEYS = "bad-keys"  # JSON: a Secret's uid to what its last Event said

logger = logging.getLogger(__name__)


class KeyReconciler:
    """Creates the first API key, and posts Events about key Secrets."""

    def __init__(self, kube: Kube, settings: Settings) -> None:
        self._kube = kube
        self._settings = settings
        self._state: Manifest = {}
        self._issued = False
        self._unsaved: dict[str, str] = {}  # what the ConfigMap has yet to take
        self._refused = False

    async def ensure_first_key(self, *, snapshot_stored: bool) -> None:
        """Creates the first key, unless there has been one. Call it before storing a snapshot.

        The key is written first, then the marker, then the snapshot. A crash in between is finished
        by the next start, and either of the later two proves that a missing key was deleted.
        """
        name = self._settings.state_config_map
        self._state = await self._kube.get(CONFIG_MAPS, name) or {
            "metadata": {"name": name, "labels": MANAGED_LABELS}
        }
        marked = _ISSUED in self._state.get("data", {})
        if not (self._issued or marked or snapshot_stored):
            await self._create_first_key()
        self._issued = True
        if not marked or self._unsaved:
            await self._save_state(_ISSUED, "true")

    async def post_events(self, key_secrets: Iterable[Manifest], verdicts: Iterable[Verdict]) -> None:
        """Posts an Event for each key that has turned bad, or good again."""
        problems = {verdict.name: verdict.problems for verdict in verdicts if verdict.kind == SECRETS.name}
        posted = self._posted()
        bad: dict[str, str] = {}
        for secret in key_secrets:
            uid = secret["metadata"]["uid"]
            if found := problems.get(secret["metadata"]["name"]):
                bad[uid] = describe(found)
                if posted.get(uid) != bad[uid]:
                    await post_event(self._kube, secret, Event("Warning", found[0].reason, bad[uid]))
            elif uid in posted:
                await post_event(self._kube, secret, Event("Normal", "Accepted", "The fault is mended"))
        if bad != posted:
            await self._save_state(_BAD_KEYS, json.dumps(bad, sort_keys=True))

    def _posted(self) -> dict[str, str]:
        try:
            return dict(json.loads(self._unsaved.get(_BAD_KEYS) or self._state["data"][_BAD_KEYS]))
        except (KeyError, ValueError, TypeError):
            return {}

    async def _create_first_key(self) -> None:
        name = self._settings.first_key_secret
        secret = {
            "metadata": {"name": name, "labels": {**MANAGED_LABELS, SECRET_LABEL: KEY_SECRET}},
            "stringData": {"key": f"corral-{secrets.token_urlsafe(32)}", "admin": "true"},
        }
        try:
            await self._kube.save(SECRETS, secret)
        except KubeError as error:
            if error.status != 409:
                raise
        else:
            logger.info("Created the first API key in Secret %s", name)

    async def _save_state(self, name: str, value: str) -> None:
        """Writes an entry of the state ConfigMap. If that is refused, an Event may repeat after a restart."""
        self._unsaved[name] = value
        data = {**self._state.get("data", {}), **self._unsaved}
        try:
            self._state = await self._kube.save(CONFIG_MAPS, {**self._state, "data": data})
        except KubeError as error:
            if not error.is_refusal:
                raise
            if not self._refused:
                message = f"Cannot write ConfigMap {self._settings.state_config_map}: {error}"
                about = CONFIG_MAPS.reference(self._state["metadata"])
                await post_event(self._kube, about, Event("Warning", Reason.STORE_REFUSED, message))
            self._refused = True
        else:
            self._unsaved, self._refused = {}, False
