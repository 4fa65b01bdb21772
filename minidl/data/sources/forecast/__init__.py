"""The `forecast` source: windows over the time series in a table."""
