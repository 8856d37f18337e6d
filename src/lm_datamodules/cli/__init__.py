"""The `lm-datamodules` command."""
