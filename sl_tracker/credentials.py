"""Finds the credentials in an address, and removes them from addresses and from any other text.

Addresses are parsed with `urllib.parse`, because the trainer uses this module and must start quickly.
"""

import os
import re
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import SplitResult, quote, quote_plus, unquote, unquote_plus, urlsplit

from sl_tracker.errors import InputError

MASK = "***"

_SECRET_NAME = r"[\w.-]*(?:pass(?:word|wd|phrase)?|pwd|secret|token|key|sig|signature|credentials?|auth|jwt)"
# A setting of a connection string, such as ODBC's `PWD=x;`. Braces quote a value, and `}}` is a brace.
_SECRET_SETTING = re.compile(
    rf"(?is)((?:^|;)\s*{_SECRET_NAME}\s*=\s*)(\{{(?:[^}}]|\}}\}})*.*?|.*?)(?=;[\w .-]+=|;?\Z)"
)
# The same in running text, where a query may stand without its address and white space ends a value.
_SECRET_IN_TEXT = re.compile(rf"(?i)([?&;#]{_SECRET_NAME}=)(?:\{{(?:[^}}]|\}}\}})*\}}|[^\s&;'\"]+)")
_ADDRESS_IN_TEXT = re.compile(r"(?<=\w)://(?:(?!,\w+://)\S)+")
_SECRET_VARIABLE = re.compile(
    r"(MLFLOW|DATABRICKS)_\w*(PASSWORD|TOKEN|SECRET)|AWS_(SECRET_ACCESS_KEY|SESSION_TOKEN)|PGPASSWORD"
)
# A shorter secret would match parts of ordinary words.
_SHORTEST_DISTINCT_SECRET = 6
# A web address may have a token as its user name. A name of this length is taken for one in any address.
_SHORTEST_TOKEN = 20


@dataclass(frozen=True)
class _Address:
    """The parts of `scheme://user_info@location?query`, as they were written."""

    scheme: str
    user_info: str
    location: str
    query: str

    @classmethod
    def parse(cls, uri: str) -> "_Address":
        """People paste credentials without escaping them, so any `@` may be the one that ends them.

        They end at the first place where the rest is a well-formed address, or else at the last `@`.
        """
        scheme, _, rest = uri.partition("://")
        starts = [0, *(at.end() for at in re.finditer("@", rest))]
        start = next((i for i in starts if _is_location(rest[i:], is_whole=i == 0)), starts[-1])
        location, _, query = rest[start:].partition("?")
        return cls(scheme, rest[:start].removesuffix("@"), location, query)

    @property
    def is_web(self) -> bool:
        return self.scheme.lower() in ("http", "https")

    def join(self, user_info: str, query: str) -> str:
        return f"{self.scheme}://{user_info}{'@' * bool(user_info)}{self.location}{'?' * bool(query)}{query}"


def _split_server(text: str) -> SplitResult | None:
    """The parts of an address without its scheme, or None if its host or port cannot be read."""
    with suppress(ValueError):
        parts = urlsplit(f"//{text}", allow_fragments=False)
        _ = parts.port
        return parts
    return None


def _is_location(text: str, is_whole: bool) -> bool:
    """Whether `text` reads as a host, a path and a query, with no credentials left in it."""
    parts = _split_server(text)
    if parts is None or "@" in parts.netloc:
        return False
    has_no_password = is_whole and ":" not in parts.netloc
    if "@" in parts.path:
        # `ada.king:123/456@host` may be a password with a slash, but no user is named like an IP address.
        is_machine = re.fullmatch(r"localhost|\d+(\.\d+){3}|.*:.*", parts.hostname or "")
        return has_no_password or bool(is_whole and is_machine and parts.port)
    return "@" not in parts.query or has_no_password or bool(parts.path and re.match(r"\w+=", parts.query))


def _masked_query(query: str) -> tuple[str, list[str]]:
    """The query with its secrets masked, and those secrets."""
    fields, secrets = [], []
    # An unescaped `&` that starts no new field is a part of the value before it.
    for field in re.split(r"&(?=[\w.%+-]+=)", query):
        name, _, value = field.partition("=")
        if value and re.fullmatch(_SECRET_NAME, unquote_plus(name), re.IGNORECASE):
            secrets += [value, unquote_plus(value)]
            fields.append(f"{name}={MASK}")
        elif settings := _SECRET_SETTING.findall(unquote_plus(value)):
            secrets += [secret.strip("{}") for _, secret in settings]
            masked = _SECRET_SETTING.sub(rf"\1{MASK}", unquote_plus(value))
            fields.append(f"{name}={quote_plus(masked, safe='*', errors='replace')}")
        else:
            fields.append(field)
    return "&".join(fields), secrets


def public_uri(uri: str) -> str:
    """An address without its user name and password, and with the secrets of its query masked.

    For example, `postgresql://ada:pw@host/db?sslpassword=x` becomes `postgresql://host/db?sslpassword=***`.
    """
    if "://" not in uri:
        return uri
    address = _Address.parse(uri)
    return address.join("", _masked_query(address.query)[0])


def without_masked_fields(uri: str) -> str:
    """A public address that can be connected to, with the driver's own way of finding a password."""
    base, _, query = uri.partition("?")
    kept = "&".join(field for field in query.split("&") if not field.endswith(f"={MASK}"))
    return f"{base}?{kept}" if kept else base


def escape_credentials(uri: str) -> str:
    """Percent-encode the user name and the password, so that every library reads them as we do.

    A library that cut them elsewhere would look up a piece of the password as a host, and print it.
    Raises InputError for an address whose credentials cannot be told from the rest.
    """
    if "://" not in uri and "@" in uri and ":" in uri and not re.match(r"[./]|file:|\w:[/\\]", uri):
        raise InputError("the MLflow address must start with its scheme, such as https:// or postgresql://")
    if "://" not in uri or not (address := _Address.parse(uri)).user_info:
        return uri
    as_written = _split_server(uri.partition("://")[2].rpartition("@")[0])
    if address.is_web and as_written and as_written.hostname and as_written.path.startswith("/"):
        raise InputError(
            "the MLflow address has a / before its last @, so it is unclear which part is the host; "
            "write a / in the password as %2F, and an @ in the path as %40"
        )
    return address.join(quote(address.user_info, safe="%:", errors="surrogateescape"), address.query)


def _secrets(uri: str) -> set[str]:
    """The secrets of an address and of the environment, in each form in which a library may print them."""
    secrets = {value for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name)}
    if "://" in uri:
        address = _Address.parse(uri)
        user, _, password = address.user_info.partition(":")
        secrets |= {password, *_masked_query(address.query)[1]}
        if (address.is_web and not password) or len(user) >= _SHORTEST_TOKEN:
            secrets.add(user)
        if password:
            secrets.add(b64encode(unquote(address.user_info).encode(errors="replace")).decode())
    secrets |= set(map(unquote, secrets))
    secrets |= {encode(x, safe="", errors="replace") for x in secrets for encode in (quote, quote_plus)}
    return secrets - {"", MASK}


def redact(text: str, uri: str = "", *, short_words: bool = False) -> str:
    """Text without credentials: those of any address in it, of `uri`, and of the environment's variables.

    A secret of under six characters may also be an ordinary word, such as the name of a data set. It is
    removed where a word such as "password" introduces it, and with `short_words` wherever it stands alone.
    """
    # First, because a password with white space would end the address that it stands in.
    if "://" in uri and (user_info := _Address.parse(uri).user_info):
        for written in (user_info, unquote(user_info)):
            text = text.replace(f"://{written}@", "://")
    text = _ADDRESS_IN_TEXT.sub(lambda found: public_uri(found[0]), text)
    for secret in sorted(_secrets(uri), key=len, reverse=True):
        if len(secret) >= _SHORTEST_DISTINCT_SECRET:
            text = text.replace(secret, MASK)
        else:
            before = r"(^|\W)" if short_words else rf"((?i:\b{_SECRET_NAME})\W{{1,4}})"
            text = re.sub(rf"{before}{re.escape(secret)}(?!\w)", rf"\1{MASK}", text)
    return _SECRET_IN_TEXT.sub(rf"\1{MASK}", text)
