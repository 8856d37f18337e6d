"""The entry point. It imports a command only to run it, so that `--help` is instant."""

import argparse
import sys
from importlib import import_module

from .mistakes import PROGRAM, reported_plainly

_TRAINER_COMMANDS = {
    "fit": "train a model",
    "validate": "evaluate on the validation split",
    "test": "evaluate on the test split",
    "predict": "continue prompts, or score each test row, into a JSONL file",
}
_OWN_COMMANDS = {
    "prepare": "download and tokenize all that a run needs, so that it runs offline",
    "export": "write a run's tokens to a folder or a bucket",
    "inspect": "show a run's data, or what the model saw at one step",
    "perplexity": "score a model on standard slices",
    "overlap": "find evaluation text in a run's training data",
    "cache": "list the caches, or remove some",
    "verify": "check every byte of an export or a cache entry",
}


def main(argv: list[str] | None = None) -> None:
    """Run the command that `argv` names. By default, the process's own arguments."""
    argv = sys.argv[1:] if argv is None else argv
    command = _parser().parse_args(argv[:1] or ["--help"]).command
    with reported_plainly():
        if command in _TRAINER_COMMANDS:
            import_module(".trainer_commands", __package__).TrainerCLI(command, argv[1:])
        else:
            import_module(f".{command}", __package__).main(argv[1:])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=PROGRAM,
        description="Language-model data and perplexity for PyTorch Lightning.",
        epilog=f"For a command's options, run: {PROGRAM} COMMAND --help",
    )
    commands = parser.add_subparsers(
        title="commands", dest="command", metavar="COMMAND", required=True
    )
    for name, summary in (_TRAINER_COMMANDS | _OWN_COMMANDS).items():
        commands.add_parser(name, help=summary)
    return parser
