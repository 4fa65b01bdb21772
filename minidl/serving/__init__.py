"""`minidl serve`: a model behind HTTP."""
