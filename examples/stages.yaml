# A run described in tokens, on this repository's own manual and code. Run it from the root.
#   lm-datamodules inspect --config examples/stages.yaml
#   lm-datamodules fit --config examples/stages.yaml
model:
  model:
    model_type: llama
    num_hidden_layers: 2
    num_attention_heads: 2
    hidden_size: 64
    intermediate_size: 192
  lr: 5e-3
  warmup_steps: 20
  schedule: cosine
data:
  class_path: MixtureDM
  init_args:
    sources:
      prose:
        class_path: TextFilesDM
        init_args: {path: docs/*.md}
      code:
        class_path: TextFilesDM
        init_args: {path: lm_datamodules/**/*.py}
    weights: {prose: 0.2, code: 0.8}
    tokenizer: byte
    # A device holds at most 8 x 256 tokens at once. Larger steps accumulate.
    seq_len: 256
    batch_size: 8
    max_eval_samples: 16
    max_passes: 4
    stages:
      # Warm up the size of a step, on short rows.
      - {tokens: 40k, tokens_per_step: 1024, seq_len: 64}
      - {tokens: 300k, tokens_per_step: 2048}
      # Anneal on more prose, as the learning rate falls.
      - {tokens: 100k, tokens_per_step: 4096, weights: {prose: 0.5, code: 0.5}}
      # Extend the context.
      - {tokens: 60k, seq_len: 256}
trainer:
  # In optimizer steps. Each stage also validates at its end.
  val_check_interval: 100
  log_every_n_steps: 10
  gradient_clip_val: 1.0
