"""The whole job in one call, built from the other layers."""
