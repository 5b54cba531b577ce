"""What is known before any weight is read."""
