"""`lm-datamodules perplexity`: score a model on standard slices or on your own text."""

import math
from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path

from ..errors import UserError
from .mistakes import PROGRAM

_DTYPES = ("float32", "bfloat16", "float16")


def main(argv: list[str]) -> None:
    """Run the command."""
    args = _parser().parse_args(argv)
    # Imported late, so that --help does not wait for torch.
    from ..cache import cache_root
    from ..perplexity.evaluate import evaluate_perplexity
    from ..perplexity.evaluation import Evaluation
    from ..perplexity.slices import DEFAULT_SLICES, Slice
    from .perplexity_model import ModelSource, choose_device

    reading = {"text_column": args.text_column, "quoting": args.quoting}
    own = [Slice(path, path=path, **reading) for path in args.text]
    names = ("seq_len", "max_windows", "stride", "batch_size", "start_with_bos")
    options = {name: getattr(args, name) for name in names}
    # All that can fail without the weights does so before they load.
    evaluation = Evaluation([*args.slices, *own] or DEFAULT_SLICES, **options)
    if args.json and Path(args.json).expanduser().is_dir():
        raise UserError(f"--json {args.json} is a folder. Pass the name of a file.")
    device = choose_device(args.device)
    source = ModelSource(args.model)
    tokenizer = source.tokenizer(args.tokenizer)
    evaluation.prepare(tokenizer, cache_root(args.cache_dir))
    model = source.load(args.dtype).to(device)
    results = evaluate_perplexity(
        model, tokenizer, evaluation.slices, cache_dir=args.cache_dir, **options
    )
    print(results)
    if args.json:
        results.save(args.json)
    if failed := [name for name, result in results.items() if not math.isfinite(result.loss)]:
        fix = "Pass --dtype float32." if args.dtype != "float32" else "Check its weights."
        raise UserError(f"{args.model} has no finite perplexity on {', '.join(failed)}. {fix}")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        f"{PROGRAM} perplexity", description="Print a model's perplexity on each slice."
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="A Hub name, a folder or a CausalLM checkpoint.")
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
    add("--json", metavar="FILE", help="Also save every field of the results here.")
    add("--tokenizer", help="By default the model's own or, for a checkpoint, its DataModule's.")
    add("--seq_len", type=int, help="By default the slice's, or the model's context if shorter.")
    add("--max_windows", type=int, help="Score only each slice's first so many windows.")
    add("--stride", type=int, help="Start a window every so many tokens, and score each once.")
    add("--batch_size", type=int, default=1, help="Windows in each forward pass (default: 1).")
    add("--start_with_bos", action="store_true", help="Start each window with an unscored BOS.")
    add("--device", help="Such as cpu or cuda:1. By default a GPU, if there is one.")
    add("--dtype", choices=_DTYPES, default=_DTYPES[0], help="Of the weights (default: float32).")
    add("--cache_dir", help="By default $LM_DATAMODULES_CACHE, or else the user's cache folder.")
    return parser
