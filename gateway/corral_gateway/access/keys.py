"""Finding the caller behind a request's credentials."""

import base64
import contextlib
import fnmatch
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Protocol

from corral_gateway.access.budgets import Budget, Spender, budgets_of
from corral_gateway.errors import GatewayError
from corral_pool.names import model_key
from corral_pool.snapshot import Grant, Key, Limits, Team, Workloads, hash_key


@dataclass(frozen=True, slots=True, eq=False)
class Caller:
    """Who made a request, and what they may do."""

    name: str
    admin: bool = False
    has_key: bool = True
    models: re.Pattern[str] | None = None
    priority: int = 0
    limits: Limits | None = None
    secret: str = ""  # the Secret that a ServiceAccount's limits come from
    key_hash: str = field(default="", repr=False)  # of the key that it showed
    expires: int | None = None
    team: str = ""
    user_header: bytes = b""
    user: str | None = None  # None if its key names no people; empty for the person that the unnamed share
    budgets: tuple[Budget, ...] = ()  # the team's, the key's, and the person's
    broken_team: str = ""  # the Secret of its team's limits, if that is invalid
    account: str = field(init=False)  # the name under which its quota and fair share are kept

    def __post_init__(self) -> None:
        object.__setattr__(self, "account", self.secret or self.name)

    @lru_cache(maxsize=4096)  # noqa: B019  # bounded, and a copy for each request would cost 2% of its CPU
    def as_user(self, user: str | None) -> "Caller":
        """This caller on behalf of one person, if its key names people."""
        if not self.user_header:
            return self
        person = Spender("user", self.account, user or "")
        budgets = (
            each._replace(spender=person) if each.spender.kind == "user" else each for each in self.budgets
        )
        return replace(self, user=person.user, budgets=tuple(budgets))

    def is_own_key(self, text: str) -> bool:
        """Whether this is the key that it showed. A client that is set up wrongly may send that as a name."""
        return hash_key(text.encode()) == self.key_hash

    def may_use(self, normal_name: str) -> bool:
        return self.models is None or bool(len(normal_name) < 1024 and self.models.match(normal_name))


# No Secret can have these names.
ANONYMOUS = Caller("(anonymous)", has_key=False)
LOCAL = Caller("(local)", admin=True, has_key=False)
NOBODY = Caller("", has_key=False)
TOKEN_NAME = "(token)"


class TokenVerifier(Protocol):
    """Verifies ServiceAccount tokens. The implementation needs jwt, which only some gateways load."""

    workloads: Workloads

    def identify(self, token: bytes, now: float) -> Caller | None: ...


class Keyring:
    """The API keys and ServiceAccount grants of one snapshot."""

    def __init__(
        self,
        keys: Iterable[Key],
        *,
        required: bool,
        keyless: Caller | None,
        tokens: TokenVerifier | None = None,
        grants: Iterable[Grant] = (),
        teams: Iterable[Team] = (),
    ) -> None:
        """`required`: keys are in use, so a wrong one is refused. `keyless`: who calls without one."""
        self._teams = {team.name: team for team in teams}
        self._callers = {
            sha256: replace(self._rights(key), admin=key.admin, key_hash=sha256)
            for key in keys
            for sha256 in filter(None, (key.sha256, key.previous_sha256))
        }
        self._grants = {grant.service_account: (grant, self._rights(grant)) for grant in grants}
        # One for each Secret of a key or a ServiceAccount, under the name of its account.
        self.accounts = {
            each.account: each for each in (*self._callers.values(), *(r for _, r in self._grants.values()))
        }
        self.has_budgets = any(each.budgets for each in self.accounts.values())
        self.names_people = any(each.user_header for each in self.accounts.values())
        self.required = required
        self._keyless = keyless
        self._tokens = tokens

    @property
    def callers(self) -> list[Caller]:
        """The callers that are known before they call, which ServiceAccounts are not."""
        return [*self._callers.values(), *filter(None, [self._keyless])]

    def identify(self, headers: Mapping[bytes, bytes], path_key: bytes | None = None) -> Caller | None:
        """The caller, or None when a key is needed and there is none. A wrong key raises."""
        if not self.required:
            return self._keyless  # OpenAI's SDKs insist on sending some key
        offered = offered_keys(headers, path_key)
        for key in filter(None, offered):
            if caller := self._callers.get(hash_key(key)):
                return _valid(caller)
            if self._tokens and (caller := self._tokens.identify(key, time.time())):
                return self._granted(caller.name)
        if any(offered):
            raise GatewayError(401, "invalid API key")
        return self._keyless

    def renewed(self, caller: Caller) -> Caller:
        """A caller that an earlier keyring admitted, with today's rights. Raises if it has none."""
        rights = self._current_rights(caller)
        return rights.as_user(caller.user) if rights.user_header else rights

    def rights_for(self, caller: Caller, model: str) -> Caller | None:
        """Today's rights of the caller's key, for none of its people, if they cover the model."""
        try:
            rights = self._current_rights(caller)
        except GatewayError:
            return None
        return rights if rights.models is None or rights.may_use(model_key(model)) else None

    def still_allows(self, caller: Caller, model: str) -> bool:
        return self.rights_for(caller, model) is not None

    def _current_rights(self, caller: Caller) -> Caller:
        if caller.key_hash:
            if (known := self._callers.get(caller.key_hash)) and known.name == caller.name:
                return _valid(known)
        elif not caller.has_key:
            if self._keyless:
                return self._keyless
        elif self._tokens and caller.name.partition("/")[0] in self._tokens.workloads.namespaces:
            return self._granted(caller.name)
        raise GatewayError(401, "the API key was revoked")

    def _granted(self, service_account: str) -> Caller:
        namespace = service_account.partition("/")[0]
        found = self._grants.get(service_account) or self._grants.get(f"{namespace}/*")
        if found is None:
            return Caller(service_account)
        grant, rights = found
        if grant.broken:
            raise GatewayError(
                401, f"the Secret {grant.name} for this ServiceAccount is invalid; see its Events"
            )
        return _valid(_as_service_account(rights, service_account))

    def _rights(self, source: Key | Grant) -> Caller:
        team = self._teams.get(source.team)
        return Caller(
            source.name,
            models=_allowed(source.models),
            priority=source.priority,
            limits=source.limits,
            expires=source.expires,
            team=source.team,
            user_header=source.user_header.encode(),
            user="" if source.user_header else None,
            budgets=(
                *budgets_of(Spender("team", source.team), team.budget if team else None),
                *budgets_of(Spender("key", source.name), source.budget),
                *budgets_of(Spender("user", source.name), source.user_budget),
            ),
            broken_team=team.secret if team and team.broken else "",
        )

    def holds_key(self, header: bytes) -> bool:
        """Whether one of our keys, or a token for any Corral, is in a header's value, under any scheme."""
        parts = {header, header.partition(b" ")[2].strip(), *re.split(rb'[\s,;"]+', header)}
        parts.update(_basic_pair(header))
        return any(hash_key(part) in self._callers or _is_corral_token(part) for part in parts)


def offered_keys(headers: Mapping[bytes, bytes], path_key: bytes | None) -> tuple[bytes | None, ...]:
    """What a request has in each place where a key can be."""
    return path_key, headers.get(b"x-api-key"), _from_authorization(headers.get(b"authorization", b""))


def key_needed() -> GatewayError:
    return GatewayError(401, "an API key is required: send it as 'Authorization: Bearer KEY'")


def _is_corral_token(text: bytes) -> bool:
    """Whether this is a JWT with a Corral's audience. One that we refuse may still open another pool."""
    if text.count(b".") == 2:
        with contextlib.suppress(ValueError):
            return b'"corral.dev/' in base64.urlsafe_b64decode(text.split(b".")[1] + b"==")
    return False


def _valid(caller: Caller) -> Caller:
    if caller.expires is not None and time.time() >= caller.expires:
        what = "this ServiceAccount's access" if caller.secret else "the API key"
        raise GatewayError(
            401, f"{what} expired at {datetime.fromtimestamp(caller.expires, UTC).isoformat()}"
        )
    if caller.broken_team:
        raise GatewayError(
            401, f"the Secret {caller.broken_team} of this key's team is invalid; see its Events"
        )
    return caller


@lru_cache(maxsize=4096)
def _as_service_account(rights: Caller, service_account: str) -> Caller:
    return replace(rights, name=service_account, secret=rights.name)


def _allowed(globs: Sequence[str] | None) -> re.Pattern[str] | None:
    if globs is None:
        return None
    # As in a name, no tag means `latest`.
    forms = [form for glob in map(model_key, globs) for form in (glob, f"{glob}:latest")]
    return re.compile("|".join(map(fnmatch.translate, forms)) or "(?!)")


def _from_authorization(header: bytes) -> bytes:
    if header[:7].lower() == b"bearer ":
        return header[7:].strip()
    pair = _basic_pair(header)
    return pair[1] if pair else header


def _basic_pair(header: bytes) -> tuple[bytes, ...]:
    """The user and the password of a Basic header; empty for any other."""
    if header[:6].lower() == b"basic ":
        with contextlib.suppress(ValueError):
            return base64.b64decode(header[6:]).partition(b":")[::2]
    return ()
