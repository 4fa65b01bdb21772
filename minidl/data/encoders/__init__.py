"""The built-in encoders, one module or package for each modality."""
