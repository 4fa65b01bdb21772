"""The audio encoder: windows of log-mel spectrograms."""
