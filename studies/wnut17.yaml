# HPTUNE_DATA=/path/to/data hptune run studies/wnut17.yaml
#
# Finds six types of rare and emerging entities in the user-written texts of WNUT 2017 (Derczynski et al. 2017).

task: token_classification

data:
  train: ${HPTUNE_DATA}/wnut17/train.conll
  validation: ${HPTUNE_DATA}/wnut17/dev.conll
  test: ${HPTUNE_DATA}/wnut17/test.conll

params:
  model: auto

metric: entity_f1

search:
  timeout: 30m
