"""Config generation for `minidl init` and the estimators: data profiling and recipe selection."""
