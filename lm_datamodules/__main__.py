"""`python -m lm_datamodules` is the `lm-datamodules` command."""

from .cli.main import main

if __name__ == "__main__":
    main()
