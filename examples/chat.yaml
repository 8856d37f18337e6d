# Teach a base model to chat, with the loss on the assistant's tokens alone. A CPU is enough.
#   lm-datamodules fit --config examples/chat.yaml
seed_everything: 0
model:
  model: HuggingFaceTB/SmolLM2-135M
  lr: 1e-4
data:
  class_path: ChatDM
  init_args:
    path: examples/chats.jsonl
    # The base model's vocabulary, with a chat template.
    tokenizer: HuggingFaceTB/SmolLM2-135M-Instruct
    split: [0.875, 0.125]
    seq_len: 256
    batch_size: 4
trainer:
  max_epochs: 2
  log_every_n_steps: 1
  gradient_clip_val: 1.0
