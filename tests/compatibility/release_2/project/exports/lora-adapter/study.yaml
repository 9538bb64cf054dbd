# hptune train study.yaml
#
# Trains this model again. `folder` is where its data and code are.

name: lora-trial-0
folder: /tmp/hptune-release-2
task: causal_lm
data:
  train: train.jsonl
  validation: validation.jsonl
precision: fp32
device: cpu
params:
  model: ./chat-model
  epochs: 3
  lr: 0.003
  batch_size: 8
  warmup_ratio: 0.1
  adaptation: lora
  lora.r: 2
  generation.max_new_tokens: 6
  optimizer: AdamW
  weight_decay: 0.0
  scheduler: linear
  accumulation_steps: 1
  max_grad_norm: 1.0
  evals_per_epoch: 1
  chat_template: true
search:
  seed: 0
