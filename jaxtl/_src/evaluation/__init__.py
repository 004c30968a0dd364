"""How well a model will do on the target."""
