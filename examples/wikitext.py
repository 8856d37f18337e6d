"""Fine-tune a small model on WikiText-2 and follow its test perplexity, on any devices."""

import argparse

from lightning import Trainer

from lm_datamodules import CausalLM, PerplexityCallback, WikiTextDM

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-14m")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--quick", action="store_true", help="one step, to see that it runs")
    args = parser.parse_args()

    data = WikiTextDM(tokenizer=args.model, seq_len=512, batch_size=2)
    trainer = Trainer(
        devices=args.devices,
        max_epochs=1,
        fast_dev_run=args.quick,
        log_every_n_steps=10,
        callbacks=[PerplexityCallback(slices=["wikitext"])],
    )
    trainer.fit(CausalLM(args.model), datamodule=data)
    print(f"WikiText-2 test perplexity: {trainer.callback_metrics['perplexity/wikitext']:.2f}")
