"""ONNX export: the graph builder, the layers' conversion, and the check against ONNX Runtime."""
