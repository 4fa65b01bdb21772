"""`minidl gradcheck`."""

import sys

from minidl.api import read_config
from minidl.network import build_graph
from minidl.network.memory import require_memory
from minidl.training.gradcheck import BATCH_SIZE, check_network
from minidl.utils.terminal import print_error, print_info, print_table


def run(config: str, overrides: list[str]) -> None:
    validated_config = read_config(config, overrides)
    require_memory(build_graph(validated_config, "float64"), BATCH_SIZE)
    results = list(check_network(validated_config))
    rows = [
        [result.layer, result.tensor, "WRONG" if result.failure else "ok", f"{result.error:.1e}"]
        for result in results
    ]
    print_table(["layer", "gradient of", "result", "relative error"], rows, text_columns=3)
    failures = [result for result in results if result.failure]
    print_info(f"\n{len(results) - len(failures)} of {len(results)} gradients are correct")
    for result in failures:
        print_error(result)
    if failures:
        sys.exit(1)
