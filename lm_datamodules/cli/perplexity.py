"""`lm-datamodules perplexity`: score and compare models on standard slices or on your own text."""

from argparse import ArgumentParser, BooleanOptionalAction

from ..errors import UserError
from . import PROGRAM

_DTYPES = ("float32", "bfloat16", "float16")
_NEEDS = {
    "protocol": "text",
    "group_by": "text",
    "reference_device": "reference",
    "reference_dtype": "reference",
}


def main(argv: list[str]) -> None:
    """Run the command."""
    args = _parser().parse_intermixed_args(argv)
    for flag, needed in _NEEDS.items():
        if getattr(args, flag) and not getattr(args, needed):
            raise UserError(f"--{flag} applies only to --{needed}. Pass that too, or neither.")
    # Imported late, so that --help does not wait for torch.
    from .perplexity_run import Run

    Run(args).score_all()


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        f"{PROGRAM} perplexity", description="Print each model's perplexity on each slice."
    )
    add = parser.add_argument
    add(
        "models",
        nargs="+",
        metavar="MODEL",
        help="A Hub name, name@revision, a folder or a CausalLM checkpoint.",
    )
    add("--reference", metavar="MODEL", help="Compare each model with this one, token by token.")
    add("--reference_device", help="By default that of the models.")
    add("--reference_dtype", choices=_DTYPES, help="By default that of the models.")
    add(
        "--slices",
        nargs="+",
        default=[],
        metavar="NAME",
        help="Standard slices. With neither this nor --text: wikitext c4 pg19.",
    )
    add(
        "--text",
        nargs="+",
        default=[],
        metavar="PATH",
        help="Your own text: each file, folder or glob is a slice.",
    )
    add("--text_column", default="text", help="With --text, the field that holds the text.")
    add(
        "--quoting",
        action=BooleanOptionalAction,
        help="With --text, whether quotes in CSV and TSV files enclose fields.",
    )
    add("--protocol", metavar="NAME", help="With --text, cut it as this standard slice is cut.")
    add("--group_by", metavar="COLUMN", help="With --text, also score each value of this field.")
    add("--json", metavar="FILE", help="Also save every field of the results here.")
    add("--csv", metavar="FILE", help="Also save the table here, unrounded and with more columns.")
    add("--markdown", metavar="FILE", help="Also save the table here, as Markdown.")
    add("--plot", metavar="FILE", help="Draw the scores and the loss by position: png, svg or pdf.")
    add("--tokenizer", help="By default the model's own or, for a checkpoint, its DataModule's.")
    add(
        "--allow_other_tokenizer",
        action="store_true",
        help="Take a --tokenizer that gives the model's ids other meanings.",
    )
    add("--seq_len", type=int, help="By default the slice's, or the model's context if shorter.")
    add("--max_windows", type=int, help="Score only each slice's first so many windows.")
    add("--stride", type=int, help="Start a window every so many tokens, and score each once.")
    add("--batch_size", type=int, default=1, help="Windows in each forward pass (default: 1).")
    add("--start_with_bos", action="store_true", help="Start each window with an unscored BOS.")
    add("--device", help="Such as cpu or cuda:1. By default a GPU, if there is one.")
    add("--dtype", choices=_DTYPES, default=_DTYPES[0], help="Of the weights (default: float32).")
    add("--cache_dir", help="By default $LM_DATAMODULES_CACHE, or else the user's cache folder.")
    return parser
