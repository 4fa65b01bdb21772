"""Generates text with a character-level language model."""

import math
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from minidl.errors import UserError
from minidl.inference.predictor import Predictor
from minidl.utils.names import format_names

MAX_PROMPT_LENGTH = 10_000  # earlier characters are not read, which bounds the time to the first output

type Decoder = Callable[[list[int]], np.ndarray]
"""Takes the tokens that follow those it has seen, and returns the next token's logits (vocabulary,)."""


def generate_text(
    model: Predictor, prompt: str, length: int, temperature: float, seed: int | None
) -> Iterator[str]:
    """Return an iterator over `length` characters that follow `prompt`. Invalid arguments raise at once."""
    alphabet = model.pipeline.first_task.get_alphabet()
    for name, value in {"length": length, "temperature": temperature, "seed": seed or 0}.items():
        if not 0 <= value < math.inf:
            raise UserError(f"the {name} must be a finite number, 0 or more, not {value}")
    prompt_tokens = _encode_prompt(prompt, alphabet)
    decode = _create_decoder(model)
    rng = np.random.default_rng(seed)

    def generate_characters(tokens: list[int]) -> Iterator[str]:
        for _ in range(length):
            logits = decode(tokens)[1:]  # token 0 is the unknown character
            # The Gumbel-max trick draws from the softmax, and needs no special case for a temperature of 0.
            token = 1 + int(np.argmax(logits + temperature * rng.gumbel(size=len(logits))))
            tokens = [token]
            yield alphabet[token]

    return generate_characters(prompt_tokens)


def _encode_prompt(prompt: str, alphabet: list[str]) -> list[int]:
    """Return the tokens of `prompt`. An empty one is a line break, or else the alphabet's first character."""
    tokens = {character: token for token, character in enumerate(alphabet)}
    prompt = unicodedata.normalize("NFC", prompt).replace("\r\n", "\n")
    if not prompt:
        return [tokens.get("\n", 1)]
    if unknown := [character for character in dict.fromkeys(prompt) if character not in tokens]:
        raise UserError(f"the prompt has characters that the training text lacks: {format_names(unknown)}")
    return [tokens[character] for character in prompt[-MAX_PROMPT_LENGTH:]]


def _create_decoder(model: Predictor) -> Decoder:
    """Return an incremental decoder (KV cache or recurrent state) if the network allows one."""
    ((input_name, input_node),) = model.graph.inputs.items()
    context: deque[int] = deque(maxlen=input_node.shape[0])

    def decode_window(tokens: list[int]) -> np.ndarray:
        """Run the whole context again. The network is causal, so the filler after it changes nothing."""
        context.extend(tokens)
        (logits,) = model.compute_task_outputs(np.resize(context, (1, *input_node.shape))).values()
        return logits[0, len(context) - 1]

    def decode_incrementally(tokens: list[int]) -> np.ndarray:
        """At its limit the stream restarts on half the context, so a character costs two steps on average."""
        context.extend(tokens)
        if stream.position + len(tokens) > stream.limit:
            stream.restart()
            replayed_count = int(min(max(stream.limit // 2, len(tokens)), stream.limit))
            tokens = list(context)[-replayed_count:]
        for token in tokens:
            (logits,) = stream({input_name: np.array([token])}).values()
        return logits[0]

    if model.graph.ensemble.member_count > 1:
        return decode_window
    try:
        stream = model.network.stream()
    except UserError:  # a layer cannot run one position at a time
        return decode_window
    return decode_incrementally


def validate_network_for_tasks(model: Predictor) -> None:
    """Have each task check that the network can learn it, as a language model must be causal."""
    input_shape = next(iter(model.graph.inputs.values())).shape
    for name, task in model.pipeline.tasks.items():

        def compute_outputs(inputs: np.ndarray, output_name: str = name) -> np.ndarray:
            return model.compute_task_outputs(inputs)[output_name]

        task.validate_network(compute_outputs, input_shape)
