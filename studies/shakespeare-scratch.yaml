# HPTUNE_DATA=/path/to/data hptune run studies/shakespeare-scratch.yaml
#
# Trains a very small GPT from scratch on the bytes of Tiny Shakespeare (from Karpathy's char-rnn).

task: causal_lm

data:
  train: ${HPTUNE_DATA}/shakespeare/input.txt

params:
  model: gpt-nano
  model.n_layer: {low: 2, high: 4, default: 3}
  epochs: 1
  evals_per_epoch: 3
  max_length: 64
  batch_size: 32
  dropout: 0
  lr: {low: 3e-4, high: 2e-2, log: true, default: 5e-4}

metric: perplexity

search:
  trials: 5
  sampler: random
  pruner: {name: median, n_startup_trials: 2}
