"""Making text, such as a file's name, safe to show."""


def printable(text: str) -> str:
    """`text` with control codes and stray bytes spelled out, so that none acts on a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
