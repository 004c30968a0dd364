"""Results, row blocks, sharded rows and scaling."""
