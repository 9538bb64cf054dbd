# HPTUNE_DATA=/path/to/data hptune train studies/sbert.yaml
#
# The recipe of Sentence-BERT (Reimers and Gurevych 2019) on the STS Benchmark alone. Nothing is searched.

task: embedding

data:
  train: ${HPTUNE_DATA}/stsb/train.csv
  validation: ${HPTUNE_DATA}/stsb/dev.csv
  test: ${HPTUNE_DATA}/stsb/test.csv
  header: false
  columns: {text: 0, text_pair: 1, score: 2}
  score_range: [0, 5]

params:
  model: google-bert/bert-base-uncased   # a plain encoder gets mean pooling
  loss: CosineSimilarityLoss
  epochs: 4
  batch_size: 16
  lr: 2e-5
  warmup_ratio: 0.1
  weight_decay: 0.01

metric: spearman
