"""Benchmark engines: each builds the network of a minidl config in one framework.

An engine module defines `create_training_step`, `create_inference_step` or both, and `worker` calls them
in a separate process. Only `minidl_engine` and `feature_extraction` import minidl.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
