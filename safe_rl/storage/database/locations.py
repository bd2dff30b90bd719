"""Where a record is: in a file, or on a PostgreSQL server whose password must stay hidden."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

_SCHEME = re.compile(r"\W*postgres(ql)?(\+\w+)?:[/\\]", re.IGNORECASE)  # `Path` drops a slash
_URL = re.compile(
    r"postgres(?:ql)?://(?:(?P<user>[^:@/?]*)(?::(?P<password>[^@/?]*))?@)?"
    r"(?P<place>[^@/?]*(?:/[^@?]*)?)(?:\?(?P<query>[^@]*))?"
)
_URL_IN_TEXT = re.compile(r"(postgres(?:ql)?(?:\+\w+)?:/+)\S*(?:@|password=)\S*", re.IGNORECASE)
_SCHEMA_NAME = re.compile(r"[a-z_][a-z0-9_]{0,62}")  # 63 characters is PostgreSQL's limit
_DEFAULT_SCHEMA = "safe_rl"


@dataclass(frozen=True, repr=False)
class Url:
    """A `Url` names a record on a PostgreSQL server. As text, it shows no user and no password.

    Attributes:
        for_driver: The URL as libpq takes it, with any password.
        schema: The schema that holds the record's tables, which the parameter `schema` names.
        place: The host, the port and the database.
        secrets: Each password in the URL, as written and decoded.
    """

    for_driver: str
    schema: str
    place: str
    secrets: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Url":
        """Read a URL. An error never quotes it, since there is then no telling what is secret."""
        found = _URL.fullmatch(text)
        if found is None:
            raise ValueError(
                "cannot read this URL; pass text such as postgresql://user:password@host/database, "
                "with any @, /, ? or & in the password written as %40, %2F, %3F or %26"
            )
        pairs = [pair.partition("=") for pair in (found["query"] or "").split("&") if pair]
        parameters = {name: value for name, _, value in pairs}
        schema = parameters.pop("schema", _DEFAULT_SCHEMA)
        if not _SCHEMA_NAME.fullmatch(schema):
            raise ValueError("the URL's schema may hold only lower-case letters, digits and _")
        if not all(equals for _, equals, _ in pairs):
            raise ValueError(
                "a parameter of the URL has no value; write any & in a password as %26"
            )
        passwords = [value for name, value in parameters.items() if name.endswith("password")]
        passwords = [each for each in (found["password"], *passwords) if each]
        query = "&".join(f"{name}={value}" for name, value in parameters.items())
        return cls(
            for_driver=text.partition("?")[0] + (f"?{query}" if query else ""),
            schema=schema,
            place=found["place"],
            secrets=(*passwords, *map(unquote, passwords)),
        )

    def __str__(self) -> str:
        schema = "" if self.schema == _DEFAULT_SCHEMA else f"?schema={self.schema}"
        return f"postgresql://{self.place}{schema}"

    def __repr__(self) -> str:
        return f"<{self}>"

    def hiding_secrets(self, message: str) -> str:
        """Return a message without this URL's passwords."""
        for secret in self.secrets:
            message = message.replace(secret, "***")
        return message


Location: TypeAlias = Path | Url
LocationLike: TypeAlias = str | os.PathLike | Url
"""The name of a file, or a `postgresql://` URL."""


def is_url(path: Any) -> bool:
    """Return whether a user's argument is meant as a PostgreSQL URL."""
    return isinstance(path, Url) or bool(_SCHEME.match(str(path)))


def location(path: LocationLike) -> Location:
    """Return the file or the server that a user's argument names."""
    if isinstance(path, Url):
        return path
    return Url.parse(str(path).strip()) if is_url(path) else Path(path)


def hiding_urls(message: str) -> str:
    """Return a message without any PostgreSQL URL that could hold a password."""
    return _URL_IN_TEXT.sub(r"\1***", message)
