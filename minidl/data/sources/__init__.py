"""The built-in data sources, one module or package for each layout of files."""
