"""Train on a mixture with the Transformers Trainer, which needs accelerate.

python examples/transformers_trainer.py README.md docs/stages.md --steps 20
python examples/transformers_trainer.py README.md docs/stages.md --steps 40 --resume
"""

import argparse

from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from lm_datamodules import MixtureDM, TextFilesDM

parser = argparse.ArgumentParser()
parser.add_argument("texts", nargs=2)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="transformers_trainer")
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()

sources = [TextFilesDM(path) for path in args.texts]
data = MixtureDM(sources, weights=[0.9, 0.1], tokenizer="byte", seq_len=64)
set_seed(0)
sizes = {"vocab_size": data.vocab_size, "n_layer": 2, "n_embd": 32, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=256, eos_token_id=256))

settings = TrainingArguments(
    args.output,
    train_sampling_strategy="sequential",  # the rows are shuffled already
    per_device_train_batch_size=data.batch_size,
    max_steps=args.steps,
    save_steps=10,
    learning_rate=3e-3,
    lr_scheduler_type="constant",
)
trainer = Trainer(
    model,
    settings,
    data_collator=data.collator,
    train_dataset=data.ordered_dataset(),
    eval_dataset=data.val_dataset,
)
trainer.train(resume_from_checkpoint=args.resume)
print(f"validation loss: {trainer.evaluate()['eval_loss']:.6f}")
