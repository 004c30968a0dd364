"""The ratio, importance-weighted validation and the refit, in one differentiable call."""
