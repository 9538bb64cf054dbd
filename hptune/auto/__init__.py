"""`model: auto`: the candidate base models, their screening, and the search space that follows from it."""
