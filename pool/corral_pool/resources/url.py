"""What counts as a server's URL: one set of patterns for Python and CEL. No message repeats the URL."""

import re

LONGEST_URL = 2048

_LABEL = "[A-Za-z0-9_-]{1,63}"
_HOST = rf"{_LABEL}(\.{_LABEL})*\.?|\[[0-9A-Fa-f:.]+\]"
_PORT = "[1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5]"
_PATH = "/([A-Za-z0-9/._~!$&()*+,;=:-]|%[0-9A-Fa-f]{2})*"
_SHAPE = f"https?://({_HOST})(:({_PORT}))?({_PATH})?"

# CEL's own isIP(url(...).getHostname()) is over the API server's cost budget.
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = "[0-9a-f]{1,4}"
_IPV6 = "|".join(
    [
        f"{_GROUP}(:{_GROUP}){{7}}",
        f":((:{_GROUP}){{1,7}}|:)",
        *(f"({_GROUP}:){{{before}}}((:{_GROUP}){{1,{7 - before}}}|:)" for before in range(1, 7)),
        f"({_GROUP}:){{7}}:",
    ]
)
_NUMERIC_HOST = r"^https?://(\[|[0-9.]+(:|/|$))"
_IP_HOST = rf"(?i)^https?://({_OCTET}(\.{_OCTET}){{3}}|\[({_IPV6})\])(:|/|$)"

_CREDENTIALS = "must not hold credentials or '@': put a token in a Secret and name it in a secretRef"
_QUERY = "must not have a query or a fragment"
_MISSHAPEN = "must be http://host[:port][/prefix] or https://host[:port][/prefix], with a port up to 65535"
_BAD_ADDRESS = "has a host that is not a plain IPv4 or IPv6 address"

# These hang on the spec, because the API server quotes the value of a string that fails its own rule.
URL_RULES = tuple(
    {"rule": f"!has(self.url) || {rule}", "message": message, "fieldPath": ".url"}
    for rule, message in (
        ("!self.url.contains('@')", _CREDENTIALS),
        ("!self.url.matches('[?#]')", _QUERY),
        (f"self.url.matches('[@?#]') || self.url.matches(r'^{_SHAPE}$')", _MISSHAPEN),
        (f"!self.url.matches(r'{_NUMERIC_HOST}') || self.url.matches(r'{_IP_HOST}')", _BAD_ADDRESS),
    )
)


def check_url(url: str) -> str:
    if len(url) > LONGEST_URL:
        raise ValueError(f"may have at most {LONGEST_URL} characters")
    if "@" in url:
        raise ValueError(_CREDENTIALS)
    if "?" in url or "#" in url:
        raise ValueError(_QUERY)
    if not re.fullmatch(_SHAPE, url):
        raise ValueError(_MISSHAPEN)
    if re.match(_NUMERIC_HOST, url) and not re.match(_IP_HOST, url):
        raise ValueError(_BAD_ADDRESS)
    return url
