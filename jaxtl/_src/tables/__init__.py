"""Raw tables, on the host: the encoder, boosted trees, ``adapt``, and all their heuristics."""
