"""What the function and command tasks share."""
