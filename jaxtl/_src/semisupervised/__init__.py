"""Learning from a few labelled rows and many unlabelled ones."""
