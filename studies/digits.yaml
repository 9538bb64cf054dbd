# hptune run studies/digits.yaml
#
# A small convolutional network on scikit-learn's handwritten digits (Alpaydin and Kaynak 1998).

task: torch

data:
  train: digits.py:images
  test: digits.py:images

params:
  model: digits.py:network
  model.channels: {low: 4, high: 32, log: true, default: 8}
  epochs: 5
  optimizer: {choices: [AdamW, SGD]}
  optimizer.momentum: {low: 0.5, high: 0.95, when: {optimizer: SGD}}
  lr:
    - {low: 3e-4, high: 3e-2, log: true, when: {optimizer: AdamW}}
    - {low: 1e-2, high: 1, log: true, when: {optimizer: SGD}}
  l2: {low: 1e-7, high: 1e-3, log: true}

metric: loss
precision: fp32

search:
  trials: 20
