"""What the `perplexity` command prints and saves."""

import os
from argparse import Namespace
from pathlib import Path

from ..errors import UserError
from ..evaluation.result import PerplexityResults
from ..reporting import log
from .perplexity_plot import check_plot, plot
from .perplexity_table import as_csv, as_json, as_markdown, as_text

_WRITERS = {"json": as_json, "csv": as_csv, "markdown": as_markdown}


class Report:
    """The finished scores. The files are written after each model, so a crash loses none."""

    def __init__(self, args: Namespace) -> None:
        self.scores: dict[str, PerplexityResults] = {}
        self._is_single = len(args.models) == 1
        self._is_plain = self._is_single and not (args.reference or args.group_by)
        given = {kind: getattr(args, kind) for kind in (*_WRITERS, "plot")}
        self._files = {kind: Path(name).expanduser() for kind, name in given.items() if name}
        for kind, file in self._files.items():
            if file.is_dir():
                raise UserError(f"--{kind} {given[kind]} is a folder. Pass the name of a file.")
            nearest = next(path for path in (file, *file.absolute().parents) if path.exists())
            if not os.access(nearest, os.W_OK) or not (nearest == file or nearest.is_dir()):
                raise UserError(f"--{kind} {given[kind]} cannot be written. Pass another.")
        if len({file.resolve() for file in self._files.values()}) < len(self._files):
            raise UserError(
                "Two of --json, --csv, --markdown and --plot name one file. Change one."
            )
        if "plot" in self._files:
            check_plot(self._files["plot"])

    def save(self) -> None:
        for kind, file in self._files.items():
            try:
                file.parent.mkdir(parents=True, exist_ok=True)
                if kind == "plot":
                    plot(self.scores, file)
                elif kind == "json" and self._is_single:
                    next(iter(self.scores.values())).save(file)
                else:
                    file.write_text(_WRITERS[kind](self.scores), encoding="utf-8", newline="")
            except OSError as error:
                raise UserError(
                    f"{file} cannot be written ({error.strerror}). Pass another."
                ) from error

    def show(self) -> None:
        if not self.scores:
            return
        first = next(iter(self.scores.values()))
        print(first if self._is_plain else as_text(self.scores))
        for name in first:
            if len({results[name].digest for results in self.scores.values()}) > 1:
                log.info(
                    'The models saw different tokens or windows of "%s", so their perplexities do '
                    "not compare. Compare bits_per_byte, with the same --seq_len.",
                    name,
                )
