"""What the tasks that use hptune's training loop have in common."""
