"""Linear models for several tasks, coupled by a graph or by shared parameters."""
