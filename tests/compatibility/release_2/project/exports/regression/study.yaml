# hptune train study.yaml
#
# Trains this model again. `folder` is where its data and code are.

name: regression-trial-0
folder: /tmp/hptune-release-2
task: classification
data:
  train: prices-train.csv
  validation: prices-validation.csv
  score_range:
  - 1000
  - 6000
precision: fp32
device: cpu
metric: mae
params:
  model: ./model
  batch_size: 8
  epochs: 3
  lr: 0.003
  head: probe
  pooling: mean
  optimizer: AdamW
  weight_decay: 0.0
  scheduler: linear
  warmup_ratio: 0.1
  accumulation_steps: 1
  max_grad_norm: 1.0
  evals_per_epoch: 1
  adaptation: full
search:
  seed: 0
