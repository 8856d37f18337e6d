"""`save`: a checkpoint as a folder that Transformers loads."""

from argparse import ArgumentParser
from pathlib import Path

from ..errors import UserError
from ..model.checkpoints import read_checkpoint
from ..model.networks import load_model
from ..model.saving import CHECKPOINT_KEY, write_folder
from . import PROGRAM


def main(argv: list[str]) -> None:
    """Run the command."""
    parser = ArgumentParser(f"{PROGRAM} save", description="Write a Transformers folder.")
    parser.add_argument("checkpoint", help="Of a CausalLM: a file, or a folder of shards.")
    parser.add_argument("folder", help="A new or empty one.")
    parser.add_argument("--merge", action="store_true", help="Whole weights, and not an adapter.")
    args = parser.parse_args(argv)
    checkpoint = read_checkpoint(Path(args.checkpoint).expanduser())
    network = load_model(args.checkpoint)
    if CHECKPOINT_KEY not in checkpoint:
        raise UserError(
            f"{args.checkpoint} does not hold its tokenizer, as earlier versions kept none. Resume "
            "the run for a step, and pass the new checkpoint."
        )
    write_folder(network, checkpoint[CHECKPOINT_KEY], args.folder, args.merge)
    print(f"Saved {args.folder}")
