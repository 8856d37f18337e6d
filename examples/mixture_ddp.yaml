# Two corpora, 80 to 20, on two devices. Each has its own validation loss.
#   lm-datamodules prepare --config examples/mixture_ddp.yaml
#   lm-datamodules fit --config examples/mixture_ddp.yaml
model:
  model: {model_type: gpt2, n_layer: 6, n_head: 6, n_embd: 384, n_positions: 512}
  lr: 6e-4
  warmup_steps: 200
  schedule: cosine
data:
  class_path: MixtureDM
  init_args:
    sources:
      stories:
        class_path: TinyStoriesDM
        init_args: {max_train_tokens: 1e8}
      wiki:
        class_path: WikiTextDM
    weights: {stories: 0.8, wiki: 0.2}
    tokenizer: openai-community/gpt2
    seq_len: 512
    batch_size: 16
    max_eval_samples: 256
trainer:
  strategy: ddp
  devices: 2
  max_steps: 5000
  val_check_interval: 500
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0
