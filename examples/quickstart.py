"""Train a tiny model on the text of Python's own help, with no download."""

from pydoc_data.topics import topics

from lightning import Callback, Trainer, seed_everything

from lm_datamodules import CausalLM, Corpus, LMDataModule


class PythonHelp(Corpus):
    def read(self, part):
        return topics.values()


class PythonHelpDM(LMDataModule):
    def make_corpus(self):
        return PythonHelp()


class PrintPerplexity(Callback):
    def on_validation_end(self, trainer, module):
        perplexity = trainer.callback_metrics["val/perplexity"]
        print(f"step {trainer.global_step:3}: validation perplexity {perplexity:6.2f}", flush=True)


if __name__ == "__main__":
    seed_everything(0, verbose=False)
    data = PythonHelpDM(tokenizer="byte", seq_len=64, batch_size=16, max_eval_samples=128)
    config = {
        "model_type": "llama",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    trainer = Trainer(
        devices=1,
        max_steps=300,
        val_check_interval=50,
        num_sanity_val_steps=0,
        callbacks=[PrintPerplexity()],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(CausalLM(config, vocab_size=data.vocab_size, lr=3e-3), datamodule=data)
