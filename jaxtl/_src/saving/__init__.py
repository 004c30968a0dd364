"""The file format, and migrations from its earlier versions."""
