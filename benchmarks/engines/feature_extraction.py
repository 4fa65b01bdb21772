"""Feature extraction with a pretrained transformer, in minidl, PyTorch, ONNX Runtime and OpenVINO.

The reference implementations run the model of the `transformers` library. They are imported inside the
functions, so that their threads never start in minidl's process.

`model_name` is a Hugging Face model. `sizes` is the height and width of the images, or the minimum and
maximum token count of the texts.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import minidl
from minidl import kernels
from minidl.hub import load_backbone

from .description import Step

Extractor = Callable[[], np.ndarray]  # returns the features (batch, 384)

PADDING_TOKEN = -1
# Ids of ordinary words in BERT's vocabulary, which begins with special and unused tokens.
TOKEN_ID_RANGE = (1000, 9000)


def generate_batch(model_name: str, batch_size: int, sizes: list[int]) -> np.ndarray:
    """Return images (batch, height, width, 3), or token ids (batch, length) padded to the longest text."""
    rng = np.random.default_rng(0)
    if not load_backbone(model_name).tokenizer:
        return rng.standard_normal((batch_size, *sizes, 3), np.float32)
    min_length, max_length = sizes
    lengths = rng.integers(min_length, max_length + 1, (batch_size, 1))
    tokens = rng.integers(*TOKEN_ID_RANGE, (batch_size, lengths.max()))
    return np.where(np.arange(lengths.max()) < lengths, tokens, PADDING_TOKEN)


def create_minidl_extractor(
    model_name: str, batch: np.ndarray, thread_count: int, precision: str
) -> Extractor:
    kernels.set_threads(thread_count)
    network = load_backbone(model_name)
    data_layer = network.layers[0]
    if network.tokenizer:
        data_layer["token_conf"]["length"] = batch.shape[1]
    else:
        data_layer["image_conf"] |= {"img_size_y": batch.shape[1], "img_size": batch.shape[2]}
    config = {"blocks": network.blocks, "layers": network.layers, "pretrained": network.pretrained}
    model = minidl.build(config, overrides=[f"layers.blocks.precision={precision}"])  # as the recipes set it
    return lambda: model.forward(batch)


def cache_position_embeddings(model: Any, height: int, width: int) -> None:
    """Interpolate a vision transformer's position embeddings once, and not for every batch."""
    import torch

    patch_count = height * width // model.config.patch_size**2
    tokens = torch.empty(1, 1 + patch_count, model.config.hidden_size)
    position_embeddings = model.embeddings.interpolate_pos_encoding(tokens, height, width).detach()
    model.embeddings.interpolate_pos_encoding = lambda *_: position_embeddings


def build_torch_network(model_name: str, batch: np.ndarray) -> tuple[Any, Any]:
    """Return a PyTorch module that computes (batch, features), and `batch` as its input tensor."""
    import torch
    import transformers

    is_image = batch.ndim == 4
    has_padding = not is_image and bool((batch == PADDING_TOKEN).any())

    class FeatureExtractor(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(model_name)
            if is_image:
                cache_position_embeddings(self.model, *batch.shape[1:3])

        def forward(self, inputs: torch.Tensor) -> torch.Tensor:
            if is_image:
                return self.model(inputs).pooler_output
            token_mask = inputs >= 0
            attention_mask = token_mask.long() if has_padding else None
            hidden_states = self.model(inputs.clamp(min=0), attention_mask).last_hidden_state
            return (hidden_states * token_mask[..., None]).sum(1) / token_mask.sum(1, keepdim=True)

    transformers.logging.disable_progress_bar()
    return FeatureExtractor().eval().requires_grad_(False), torch.from_numpy(batch).movedim(-1, 1)


def create_pytorch_extractor(
    model_name: str, batch: np.ndarray, thread_count: int, precision: str
) -> Extractor:
    import torch

    torch.set_num_threads(thread_count)
    network, inputs = build_torch_network(model_name, batch)
    return torch.inference_mode()(lambda: network(inputs).numpy())


def create_onnxruntime_extractor(
    model_name: str, batch: np.ndarray, thread_count: int, precision: str
) -> Extractor:
    from .onnxruntime_engine import compile_model, export_network, quantize_products

    contents, inputs = export_network(*build_torch_network(model_name, batch))
    return compile_model(
        quantize_products(contents) if precision == "int8" else contents, inputs, thread_count
    )


def create_openvino_extractor(
    model_name: str, batch: np.ndarray, thread_count: int, precision: str
) -> Extractor:
    from .onnxruntime_engine import export_network
    from .openvino_engine import compile_model

    contents, inputs = export_network(*build_torch_network(model_name, batch))
    return compile_model(contents, inputs, thread_count, quantizes_transformer=precision == "int8")


EXTRACTOR_FACTORIES = {
    "minidl": create_minidl_extractor,
    "pytorch": create_pytorch_extractor,
    "onnxruntime": create_onnxruntime_extractor,
    "openvino": create_openvino_extractor,
}


def create_extraction_step(
    engine_name: str,
    model_name: str,
    batch_size: int,
    sizes: list[int],
    thread_count: int,
    precision: str,
    features_path: str,
) -> Step:
    """Save one engine's features to the .npy file `features_path`, and return a step that computes them."""
    batch = generate_batch(model_name, batch_size, sizes)
    extract_features = EXTRACTOR_FACTORIES[engine_name](model_name, batch, thread_count, precision)
    np.save(features_path, extract_features())
    return lambda: float(extract_features().flat[0])
