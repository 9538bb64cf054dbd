{
 "task": "classification",
 "data": {
  "train": "classes-train.csv"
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
  }
 },
 "precision": "fp32",
 "device": "cpu",
 "search": {
  "pruner": "none"
 }
}