"""What a study has found, as plain data."""
