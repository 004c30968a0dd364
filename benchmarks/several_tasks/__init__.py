"""Multi-task learning and supervised transfer."""
