"""`minidl serve`."""

import sys
from pathlib import Path

from minidl.api import load
from minidl.cli.arguments import apply_data_overrides, get_precision_override
from minidl.errors import UserError
from minidl.utils.extras import import_extra
from minidl.utils.terminal import print_info

BYTES_PER_MB = 2**20


def run(run_path: Path, overrides: list[str], host: str, port: int, max_request_mb: int) -> None:
    for module in ("starlette", "uvicorn", "python_multipart"):
        import_extra(module, "serve", "Serving")
    from minidl.serving.app import create_app, open_listener, run_server

    model = load(run_path, get_precision_override(overrides))
    for argument in apply_data_overrides(overrides, model.config):
        raise UserError(f"unexpected argument {argument!r}; expected data.KEY=VALUE")
    model.get_source()  # an invalid override is the operator's error, not each client's
    app = create_app(model, max_request_mb * BYTES_PER_MB)
    with open_listener(host, port) as listener:
        address, bound_port = listener.getsockname()[:2]
        url = f"http://[{address}]:{bound_port}" if ":" in address else f"http://{address}:{bound_port}"
        print_info(f"Serving {run_path} at {url}")
        print_info(f"POST /predict takes up to {max_request_mb} MB; see /openapi.json. Ctrl+C stops.")
        sys.stdout.flush()
        run_server(app, listener)
