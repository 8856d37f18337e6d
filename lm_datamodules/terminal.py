"""Making text, such as a file's name, safe to show."""

import re

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+://"
# In running text, a URL ends at its closing quote, or else at a space.
_URL_IN_TEXT = re.compile(
    rf"""(?<='){_SCHEME}[^'\n]*|(?<="){_SCHEME}[^"\n]*|\b{_SCHEME}\S*[^\s.,:;)'"`]"""
)
# Up to the last "@" before the path. A colon that starts no port starts a password, with any "/".
_LOGIN = re.compile(r"(?:[^/:\[]*:(?!\d*(?:[/?#]|$))[^@]*@)?(?:[^/?]*@)?")


def is_url(place: object) -> bool:
    return isinstance(place, str) and re.match(_SCHEME, place.lstrip()) is not None


def split_url(url: str) -> tuple[str, str, str]:
    """The URL without its login and its query, which may be secret, and then those two."""
    scheme, _, rest = url.lstrip().partition("://")
    login = query = ""
    # Azure writes container@account.
    if not scheme.lower().startswith(("az", "abfs")) and (found := _LOGIN.match(rest)):
        login, rest = found[0].removesuffix("@"), rest[found.end() :]
    if scheme.lower() in ("http", "https"):
        rest, _, query = rest.partition("#")[0].partition("?")
    elif re.search(r"\?[^/]*=", rest):  # a lone "?" is a glob's
        rest, _, query = rest.partition("?")
    return f"{scheme}://{rest}", login, query


def without_secrets(value: str) -> str:
    """A URL, or text that may hold some, without their logins and queries."""
    return split_url(value)[0] if is_url(value) else text_without_secrets(value)


def text_without_secrets(text: str) -> str:
    """The same for a sentence, which may start with a URL."""
    return _URL_IN_TEXT.sub(lambda url: split_url(url[0])[0], text) if "://" in text else text


def printable(text: str) -> str:
    """`text` with control codes and stray bytes spelled out, so that none acts on a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """For a message."""
    return "\n".join(map(printable, text_without_secrets(text).split("\n")))
