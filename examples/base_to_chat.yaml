# From a base model with no chat template to a folder that Transformers chats with. A CPU is enough.
#   lm-datamodules fit --config examples/base_to_chat.yaml
#   lm-datamodules save checkpoints/last.ckpt out/
seed_everything: 0
model:
  model: EleutherAI/pythia-14m
  lr: 1e-4
data:
  class_path: ChatDM
  init_args:
    path: examples/chats.jsonl
    chat_template: examples/chatml.jinja
    special_tokens: ["<|im_start|>", "<|im_end|>"]
    split: [0.875, 0.125]
    seq_len: 256
    batch_size: 4
trainer:
  # So few conversations take many passes to teach a new token.
  max_epochs: 15
  log_every_n_steps: 1
  gradient_clip_val: 1.0
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {dirpath: checkpoints, save_last: true}
    - class_path: PerplexityCallback
      init_args:
        slices: [{name: held-out, split: val}]
        reference: start
