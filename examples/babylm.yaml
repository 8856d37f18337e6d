# A small Llama on BabyLM's strict-small corpus, from scratch.
#   lm-datamodules fit --config examples/babylm.yaml
model:
  model:
    model_type: llama
    num_hidden_layers: 6
    num_attention_heads: 4
    hidden_size: 256
    intermediate_size: 1024
    tie_word_embeddings: true
  lr: 1e-3
  warmup_steps: 200
  schedule: cosine
data:
  class_path: BabyLMDM
  init_args:
    tokenizer: openai-community/gpt2
    seq_len: 512
    batch_size: 16
    max_eval_samples: 1000
    # Cut the rows at other places in each epoch.
    chunking:
      class_path: Packed
      init_args: {random_offset: true}
trainer:
  max_epochs: 10
  gradient_clip_val: 1.0
