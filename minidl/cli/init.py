"""`minidl init`."""

from pathlib import Path

from minidl.autoconfig.config_file import format_config_file
from minidl.autoconfig.generate import estimate_config_duration, generate_config
from minidl.cli.arguments import select_status_printer
from minidl.data.source import InitOptions
from minidl.diagnostics import collect_diagnostics
from minidl.utils.files import require_replaceable, write_atomically
from minidl.utils.system import format_command


def run(
    data: Path,
    overrides: list[str],
    out: Path,
    target: list[str] | None,
    task: str | None,
    horizon: int | None,
    masks: Path | None,
    pretrained: str | None,
    overwrite: bool,
) -> None:
    require_replaceable(out, overwrite=overwrite)
    if horizon is not None:
        task = task or "forecast"
        overrides = [f"data.horizon={horizon}", *overrides]
    init_options = InitOptions(data, list(dict.fromkeys(target or [])), task, masks, pretrained)
    with collect_diagnostics() as diagnostics:
        config, profile = generate_config(init_options, overrides)
    messages = [str(diagnostic) for diagnostic in diagnostics]
    with write_atomically(out, overwrite=overwrite) as file:
        file.write(format_config_file(config, messages, out.parent).encode(errors="backslashreplace"))
    print_status = select_status_printer(out)
    for message in messages:
        print_status(message)
    print_status(estimate_config_duration(config, profile))
    print_status(f"\nWrote {out}. Next: minidl train {format_command([str(out)])}")
