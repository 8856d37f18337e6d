"""Making text, such as a file's name, safe to show."""

import re

_URL = re.compile(r"(\w://)(?:[^/\s@]*:[^/\s@]*@)?([^\s?'\"<>]*)(\?[^\s'\"<>=]*=[^\s'\"<>]*)?")


def without_secrets(text: str) -> str:
    """`text` with the password and the query string taken out of each URL in it."""
    return _URL.sub(r"\1\2", text) if "://" in text else text


def printable(text: str) -> str:
    """`text` with control codes and stray bytes spelled out, so that none acts on a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """For a message."""
    return "\n".join(map(printable, without_secrets(text).split("\n")))
