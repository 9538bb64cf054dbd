{
 "task": "classification",
 "data": {
  "train": "classes-train.csv",
  "validation": "classes-validation.csv",
  "test": "classes-test.csv"
 },
 "params": {
  "model": "auto"
 },
 "precision": "fp32",
 "device": "cpu",
 "search": {
  "models": [
   "./model",
   "./other-model"
  ],
  "trials": 6,
  "keep_models": 1
 }
}