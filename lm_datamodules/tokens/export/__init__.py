"""Exports: folders of tokens that need no source, cache or Hub, on a disk or at a URL."""
