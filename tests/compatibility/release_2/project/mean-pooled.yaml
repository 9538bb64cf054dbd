{
 "task": "classification",
 "data": {
  "train": "classes-train.csv",
  "validation": "classes-validation.csv",
  "test": "classes-test.csv"
 },
 "params": {
  "model": "./model",
  "epochs": 2,
  "lr": 0.003,
  "batch_size": 8,
  "warmup_ratio": 0.1,
  "head": "probe",
  "pooling": "mean"
 },
 "precision": "fp32",
 "device": "cpu",
 "search": {
  "trials": 1
 }
}