"""Documents from the Hub, local files and in-memory datasets."""
