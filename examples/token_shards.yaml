# GPT-2 small on token files from nanoGPT, llm.c, Megatron, Dolma or datatrove, read in place.
#   lm-datamodules fit --config examples/token_shards.yaml --data.path YOUR_FOLDER
model:
  model: {model_type: gpt2}
  # With no tokenizer, the data does not know it. This is GPT-2's 50,257, padded for speed.
  vocab_size: 50304
  lr: 6e-4
  weight_decay: 0.1
  warmup_steps: 700
  schedule: cosine
data:
  class_path: TokenFilesDM
  init_args:
    # Files with "val" as a word of their name are the validation split.
    path: data/fineweb10B
    seq_len: 1024
    batch_size: 16
    max_eval_samples: 1024
trainer:
  max_steps: 19000
  accumulate_grad_batches: 32
  # In batches, so every 250 optimizer steps.
  val_check_interval: 8000
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0
