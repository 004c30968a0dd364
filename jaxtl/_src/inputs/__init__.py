"""The boundary between users' input and the compiled cores."""
