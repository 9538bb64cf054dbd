"""`hptune.TrainerCallback`, and what the tasks that run the user's own code do with its reports."""
