"""Who is told of progress: the terminal and experiment trackers."""
