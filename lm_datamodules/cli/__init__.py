"""The `lm-datamodules` command."""

PROGRAM = "lm-datamodules"
