# hptune run demo.yaml
#
# Tunes a model to find the words of a docstring that name one of the function's arguments, or a type.

task: token_classification

data:
  train: train.conll             # a word and its tag on each line, and an empty line after each sentence
  validation: validation.conll   # chooses the best trial; without it, a tenth is held out
  test: test.conll               # scored at the end, never used to choose

params:                          # a plain value is fixed; low/high or choices is searched
  model: auto                    # hptune screens base models, and sizes the search to them

metric: entity_f1                # also: entity_precision, entity_recall, token_accuracy, loss

search:
  timeout: 3m                    # for the whole study: raise it and run again to search on
