"""A layer that a config defines by a formula."""

from typing import Any

from minidl.layers import Layer, Shape, register_layer
from minidl.tracing.formula import CONSTANTS, Formula


@register_layer("expression")
class Expression(Layer):
    """A formula in NumPy's syntax, from which the gradient, the output's shape and the ONNX graph derive."""

    formula: str
    """A function of the input `x`, or of the inputs `x1`, `x2` and so on, such as `x * sigmoid(gain * x)`."""
    params: dict[str, float] | None = None
    """The initial value of each trainable parameter, a vector with the first input's channels."""

    def validate(self) -> None:
        self._parsed_formula = Formula(self.formula)

    def setup(self, *shapes: Shape) -> None:
        self._input_names = (
            [f"x{number}" for number in range(1, len(shapes) + 1)] if len(shapes) > 1 else ["x"]
        )
        for name, initial_value in (self.params or {}).items():
            if name in self._input_names or name in CONSTANTS:
                raise ValueError(f"params: {name!r} is already the name of an input or a constant")
            if name not in self._parsed_formula.variable_names:
                raise ValueError(f"params: formula does not use {name!r}")
            self.param(name, shapes[0][-1], initial_value)
        self._parsed_formula.check_variables([*self._input_names, *self.parameters])

    def forward(self, *inputs: Any) -> Any:
        variables = dict(zip(self._input_names, inputs, strict=True))
        variables |= {name: parameter.value for name, parameter in self.parameters.items()}
        return self._parsed_formula.evaluate(variables)
