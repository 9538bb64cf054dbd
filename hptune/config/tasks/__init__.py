"""What each task reads, takes and measures. None of it needs torch."""
