"""The histogram monitor. It repeats the step in a separate pass, so it cannot change the training."""

import numpy as np

from minidl.config import Config, MonitorOptions
from minidl.errors import ConfigError, UserError
from minidl.network import Graph, Node
from minidl.report.histograms import LOGARITHMIC_BINNING, LogRecord, create_histogram_record
from minidl.serialization.run_directory import HISTOGRAMS_LOG
from minidl.training.model import Model
from minidl.training.timers import measure_time
from minidl.training.trainer import Trainer, TrainerCallback
from minidl.utils.shapes import Arrays


def select_monitored_layers(config: Config, graph: Graph) -> list[str]:
    """Return, in graph order, the layers that `monitor.layers` names and those that define a binning."""
    requested = config.monitor.layers if config.monitor else []
    selected = {name for name in graph.nodes_by_layer if graph[name].layer.binning is not None}
    if requested == "all":
        selected.update(name for name in graph.nodes_by_layer if name == graph.ensemble.get_config_name(name))
        requested = []
    error_messages = []
    for name in requested:
        try:
            selected.update(graph.resolve_layer_names(name))
        except UserError as error:
            error_messages.append(config.source["monitor"].format_error(f"monitor: {error}", "layers"))
    if error_messages:
        raise ConfigError(*error_messages)
    return [name for name in graph.nodes_by_layer if name in selected]


class Monitor(TrainerCallback):
    """Logs histograms of the monitored layers' activations, parameters and gradients."""

    def __init__(self, model: Model) -> None:
        self.period = (model.config.monitor or MonitorOptions()).every
        self.layers = {
            name: model.graph[name].layer for name in select_monitored_layers(model.config, model.graph)
        }
        # A layer's activation is what the next layer receives: its output after `act`, or the loss's input.
        output_nodes = model.graph.nodes_by_layer | model.network.output_nodes
        self.layer_name_by_node = {output_nodes[name].name: name for name in self.layers}

    def on_backward_end(self, trainer: Trainer, inputs: Arrays, targets: Arrays) -> None:
        """Log the histograms for the current batch, every `period` steps."""
        step = trainer.progress.step
        if step % self.period or not self.layers:
            return
        records_by_layer: dict[str, list[LogRecord]] = {name: [] for name in self.layers}

        def add_record(layer_name: str, tensor_name: str, array: np.ndarray) -> None:
            record = {"step": step, "layer": layer_name, "tensor": tensor_name}
            record |= create_histogram_record(array, self.layers[layer_name].binning or LOGARITHMIC_BINNING)
            records_by_layer[layer_name].append(record)

        def visit_node(node: Node, tensor_name: str, array: np.ndarray) -> None:
            if node.name in self.layer_name_by_node:
                add_record(self.layer_name_by_node[node.name], tensor_name, array)

        with measure_time(trainer.timers["monitor"]):
            trainer.model.inspect_batch(trainer.get_batch_inputs(), targets, visit_node)
            for layer_name, layer in self.layers.items():
                for tensor_name, parameter in layer.parameters.items():
                    if parameter.learned:
                        add_record(layer_name, tensor_name, parameter.value)
                    if parameter.learned and not layer.frozen:
                        add_record(layer_name, f"{tensor_name}.gradient", parameter.grad)
            trainer.log_records(
                HISTOGRAMS_LOG, [record for records in records_by_layer.values() for record in records]
            )
