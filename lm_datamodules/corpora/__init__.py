"""A module per corpus: where its text is, and what a document is."""
