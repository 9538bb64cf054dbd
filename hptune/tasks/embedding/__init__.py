"""Fine-tunes a sentence-transformers model."""
