{
 "task": "causal_lm",
 "data": {
  "train": "train.jsonl",
  "validation": "validation.jsonl"
 },
 "params": {
  "model": "./chat-model",
  "epochs": 3,
  "lr": {
   "choices": [
    0.003,
    0.01
   ],
   "default": 0.003
  },
  "batch_size": 8,
  "warmup_ratio": 0.1,
  "adaptation": "lora",
  "lora.r": 2,
  "generation.max_new_tokens": 6
 },
 "precision": "fp32",
 "device": "cpu",
 "search": {
  "pruner": "none"
 }
}