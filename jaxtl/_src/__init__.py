"""Private implementation. Each folder imports only from the layers below it."""
