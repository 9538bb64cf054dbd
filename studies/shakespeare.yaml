# HPTUNE_DATA=/path/to/data hptune run studies/shakespeare.yaml
#
# Fine-tunes DistilGPT2 on a tenth of Tiny Shakespeare (from Karpathy's char-rnn), in full or through LoRA.

task: causal_lm

data:
  train: ${HPTUNE_DATA}/shakespeare/input.txt
  max_rows: {train: 48, validation: 12}   # passages of about 2,000 characters

params:
  model: distilbert/distilgpt2
  epochs: 1
  max_length: 128
  batch_size: 4
  adaptation: {choices: [full, lora]}
  lr:
    - {low: 2e-5, high: 5e-4, log: true, when: {adaptation: full}}
    - {low: 2e-4, high: 5e-3, log: true, when: {adaptation: lora}}

metric: perplexity

search:
  trials: 5
  sampler: random
