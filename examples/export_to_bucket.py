"""Tokenize on a Dask cluster into a bucket, then train from it with no text, cache or Hub.

    python export_to_bucket.py prepare s3://bucket/notes "notes/*.jsonl" --scheduler tcp://host:8786
    HF_HUB_OFFLINE=1 python export_to_bucket.py train s3://bucket/notes

Credentials come from the environment, on the workers too. With no scheduler, the cluster is local.
"""

from argparse import ArgumentParser

import lm_datamodules as lm


def prepare(args):
    from distributed import Client

    data = lm.TextFilesDM(args.text, tokenizer=args.tokenizer, seq_len=64)
    local = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with Client(args.scheduler) if args.scheduler else Client(**local) as client:
        data.export(args.url, executor=client.get_executor())


def train(args):
    from lightning import Trainer, seed_everything

    seed_everything(0, verbose=False)
    data = lm.TokenFilesDM(args.url, batch_size=16, max_eval_samples=64)
    config = {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 64}
    model = lm.CausalLM(config, vocab_size=data.vocab_size, lr=3e-3)
    trainer = Trainer(devices=1, max_steps=args.steps, logger=False, enable_checkpointing=False)
    trainer.fit(model, datamodule=data)
    (metrics,) = trainer.validate(model, datamodule=data, verbose=False)
    print(f"validation perplexity: {metrics['val/perplexity']:.2f}")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__.partition("\n")[0])
    commands = parser.add_subparsers(required=True)
    preparing, training = commands.add_parser("prepare"), commands.add_parser("train")
    for command, run in ((preparing, prepare), (training, train)):
        command.add_argument("url", help="where the export is kept")
        command.set_defaults(run=run)
    preparing.add_argument("text", help="a file, folder, glob or URL that every worker can read")
    preparing.add_argument("--tokenizer", default="openai-community/gpt2")
    preparing.add_argument("--scheduler", help="such as tcp://host:8786")
    training.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    args.run(args)
