"""The `table` source."""
