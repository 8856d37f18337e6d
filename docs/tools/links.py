"""A MkDocs hook. The site has no checkout beside it, so a link into one becomes plain text."""

import re


def on_page_markdown(markdown, **_):
    return re.sub(r"\[([^]]+)\]\(\.\./[^)]*\)", r"\1", markdown)
