# Fine-tune a pretrained model on WikiText-2, and log its standard perplexity.
#   lm-datamodules fit --config examples/wikitext.yaml
model:
  model: EleutherAI/pythia-14m
  lr: 1e-4
  warmup_steps: 20
  schedule: cosine
data:
  class_path: WikiTextDM
  init_args:
    tokenizer: EleutherAI/pythia-14m
    seq_len: 512
    batch_size: 8
trainer:
  max_epochs: 1
  gradient_clip_val: 1.0
  callbacks:
    - class_path: PerplexityCallback
      init_args:
        slices: [wikitext]
