"""Rows that belong to tasks, and linear models that tie the tasks together."""
