{
 "task": "optuna",
 "objective": "script.py:objective",
 "direction": "maximize",
 "search": {
  "trials": 6,
  "pruner": "none",
  "try_first": [
   {
    "kind": "damped"
   },
   {
    "kind": "plain"
   }
  ]
 }
}