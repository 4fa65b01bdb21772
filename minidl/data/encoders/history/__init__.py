"""The `history` encoder: a window of one time series, with a statistical forecast of its future."""
