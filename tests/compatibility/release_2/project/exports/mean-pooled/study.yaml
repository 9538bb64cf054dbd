# hptune train study.yaml
#
# Trains this model again. `folder` is where its data and code are.

name: mean-pooled-trial-0
folder: /tmp/hptune-release-2
task: classification
data:
  train: classes-train.csv
  validation: classes-validation.csv
  test: classes-test.csv
precision: fp32
device: cpu
params:
  lr: 0.003
  warmup_ratio: 0.1
  batch_size: 8
  model: ./model
  epochs: 2
  head: probe
  pooling: mean
  optimizer: AdamW
  weight_decay: 0.0
  scheduler: linear
  accumulation_steps: 1
  max_grad_norm: 1.0
  evals_per_epoch: 1
  adaptation: full
search:
  seed: 0
