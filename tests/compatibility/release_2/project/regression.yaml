{
 "task": "classification",
 "data": {
  "train": "prices-train.csv",
  "validation": "prices-validation.csv",
  "score_range": [
   1000,
   6000
  ]
 },
 "params": {
  "model": "./model",
  "batch_size": 8,
  "epochs": 3,
  "lr": {
   "choices": [
    0.003,
    0.01
   ],
   "default": 0.003
  },
  "head": "probe",
  "pooling": "mean"
 },
 "precision": "fp32",
 "device": "cpu",
 "search": {
  "pruner": "none"
 },
 "metric": "mae"
}