{
 "task": "command",
 "command": [
  "python",
  "program.py",
  "${SCALE}",
  "--token=${SERVICE_TOKEN}"
 ],
 "direction": "maximize",
 "params": {
  "epochs": 4,
  "x": {
   "low": 0.1,
   "high": 1.0
  }
 },
 "search": {
  "trials": 2,
  "pruner": "none"
 }
}