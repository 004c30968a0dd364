"""Learning from a source and a few target labels."""
