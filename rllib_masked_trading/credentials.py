"""Keeping the credentials in a URI out of all that is printed or stored."""

import os
import re
from typing import Any

SHORTEST_KEY = 6  # a shorter value is a switch, such as `true`
# `Path` leaves one slash of the two. A secret may hold `/` and `@` that nobody escaped.
_LOGIN = r'(?<=\w\w:/)(/?)[^/@:\s"]*:[^@\s"]*@(?:[^/?\s"]*@)?'
_TOKEN_AS_USER = r"(?:(?<=http://)|(?<=https://))[^/@?\s]+@"
_SIGNED = "sv|ss|srt|sp|se|st|spr|sip|sr|si|sdd|ses|sk(?:oid|tid|t|e|s|v)"  # an Azure SAS's parts
_OPTION = rf"(?<=[?&;])(?:[\w.-]*(?:key|token|sig|secret|passw|credential)[\w.-]*|{_SIGNED})="
_CREDENTIALS = re.compile(rf"""{_LOGIN}|{_TOKEN_AS_USER}|{_OPTION}[^&\s'"]*&?""", re.IGNORECASE)


def without_credentials(value: Any) -> Any:
    """Text, or nested lists and dicts, with no login or secret option in any URI. Others stay."""
    if isinstance(value, dict):
        return {key: without_credentials(part) for key, part in value.items()}
    if isinstance(value, list):
        return [without_credentials(part) for part in value]
    if isinstance(value, str) and ":/" in value:
        return _CREDENTIALS.sub(lambda match: match[1] or "", value)
    return value


def without_keys(text: str) -> str:
    """Less the value of each variable of the environment that is named like a secret."""
    named = re.compile("KEY|SECRET|TOKEN|PASS|CREDENTIAL", re.IGNORECASE)
    keys = {value.strip() for name, value in os.environ.items() if named.search(name)}
    for key in sorted(keys, key=len, reverse=True):
        text = text.replace(key, "***") if len(key) >= SHORTEST_KEY else text
    return without_credentials(text)


def without_secrets(source: str) -> str:
    """A URI for a message: without its login and all of its options."""
    if "://" not in source:
        return source
    return without_credentials(re.sub(r"(?<=://)[^/@]*:[^@]*@(?:[^/?]*@)?|\?.*", "", source))
