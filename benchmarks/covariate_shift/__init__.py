"""The main call and the linear fits."""
