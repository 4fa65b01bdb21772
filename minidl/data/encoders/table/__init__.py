"""The encoder for a table's columns."""
