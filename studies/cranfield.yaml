# HPTUNE_DATA=/path/to/data hptune run studies/cranfield.yaml
#
# The Cranfield collection (Cleverdon) in the BEIR layout: 225 queries over 1,400 aeronautics abstracts.

task: embedding

data:
  beir: ${HPTUNE_DATA}/cranfield

params:
  model: sentence-transformers/all-MiniLM-L6-v2
  loss: MultipleNegativesRankingLoss
  epochs: 2
  max_length: 128
  lr: {low: 1e-5, high: 3e-4, log: true}
  batch_size: {choices: [16, 32]}
  loss.scale: {low: 10, high: 40, default: 20}

metric: ndcg@10

search:
  trials: 6
  sampler: random
  pruner: {name: median, n_startup_trials: 2}
