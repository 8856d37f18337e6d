# A character model of Shakespeare, from scratch. The data gives the model its vocab_size.
#   lm-datamodules fit --config examples/shakespeare.yaml
model:
  model: {model_type: gpt2, n_layer: 4, n_head: 4, n_embd: 128, n_positions: 256}
  lr: 1e-3
  warmup_steps: 100
  schedule: cosine
data:
  class_path: ShakespeareDM
  init_args:
    seq_len: 256
    batch_size: 32
trainer:
  max_steps: 2000
  val_check_interval: 250
  gradient_clip_val: 1.0
