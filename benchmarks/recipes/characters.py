"""Evaluate minidl's character-level language models against nanoGPT's CPU recipe in PyTorch.

python benchmarks/recipes/characters.py DIRECTORY    with shakespeare.txt

Each loss is in nats per character, over the last tenth of the text in windows of 64 characters.
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path

import torch
from minidl_commands import run_minidl
from torch import Tensor, nn
from torch.nn import functional

# nanoGPT's settings for CPUs.
LAYER_COUNT = 4
HEAD_COUNT = 4
EMBEDDING_SIZE = 128
CONTEXT_LENGTH = 64
BATCH_SIZE = 12
STEP_COUNT = 2000
WARM_UP_STEP_COUNT = 100
MAX_LEARNING_RATE = 1e-3
MIN_LEARNING_RATE = 1e-4
WEIGHT_DECAY = 0.1
INIT_STD = 0.02
TRAINING_FRACTION = 0.9


class TransformerBlock(nn.Module):
    """A pre-norm causal transformer block on (batch, length, EMBEDDING_SIZE)."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(EMBEDDING_SIZE, bias=False)
        self.mlp_norm = nn.LayerNorm(EMBEDDING_SIZE, bias=False)
        self.qkv_projection = nn.Linear(EMBEDDING_SIZE, 3 * EMBEDDING_SIZE, bias=False)
        self.output_projection = nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE, bias=False)
        self.up_projection = nn.Linear(EMBEDDING_SIZE, 4 * EMBEDDING_SIZE, bias=False)
        self.down_projection = nn.Linear(4 * EMBEDDING_SIZE, EMBEDDING_SIZE, bias=False)
        for layer in self.qkv_projection, self.up_projection:
            nn.init.normal_(layer.weight, std=INIT_STD)
        for layer in self.output_projection, self.down_projection:
            nn.init.normal_(layer.weight, std=INIT_STD / math.sqrt(2 * LAYER_COUNT))

    def forward(self, x: Tensor) -> Tensor:
        projections = self.qkv_projection(self.attention_norm(x)).unflatten(2, (3, HEAD_COUNT, -1))
        query, key, value = projections.permute(2, 0, 3, 1, 4)
        context = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.output_projection(context.transpose(1, 2).flatten(2))
        return x + self.down_projection(functional.gelu(self.up_projection(self.mlp_norm(x))))


class GPT(nn.Module):
    """A GPT without biases or dropout, whose output layer is tied to the token embedding."""

    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.token_embedding = nn.Parameter(INIT_STD * torch.randn(vocabulary_size, EMBEDDING_SIZE))
        self.position_embedding = nn.Parameter(INIT_STD * torch.randn(CONTEXT_LENGTH, EMBEDDING_SIZE))
        blocks = [TransformerBlock() for _ in range(LAYER_COUNT)]
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(EMBEDDING_SIZE, bias=False))

    def forward(self, windows: Tensor) -> Tensor:
        """Return the mean next-token loss of `windows` (batch, CONTEXT_LENGTH + 1)."""
        embeddings = functional.embedding(windows[:, :-1], self.token_embedding) + self.position_embedding
        logits = self.blocks(embeddings) @ self.token_embedding.T
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def compute_learning_rate(step_index: int) -> float:
    """Return the rate of a linear warm-up followed by a cosine decay."""
    if step_index < WARM_UP_STEP_COUNT:
        return MAX_LEARNING_RATE * (step_index + 1) / WARM_UP_STEP_COUNT
    progress = (step_index - WARM_UP_STEP_COUNT) / (STEP_COUNT - WARM_UP_STEP_COUNT)
    return (
        MIN_LEARNING_RATE + (MAX_LEARNING_RATE - MIN_LEARNING_RATE) * (1 + math.cos(math.pi * progress)) / 2
    )


def train_gpt(model: GPT, tokens: Tensor, step_count: int) -> float:
    """Train on random windows of `tokens`, and return the CPU seconds of the steps."""
    windows = tokens.unfold(0, CONTEXT_LENGTH + 1, 1)
    vectors = [parameter for parameter in model.parameters() if parameter.ndim == 1]
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    groups = [{"params": vectors, "weight_decay": 0.0}, {"params": matrices, "weight_decay": WEIGHT_DECAY}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    start_seconds = time.process_time()
    for step_index in range(step_count):
        for group in optimizer.param_groups:
            group["lr"] = compute_learning_rate(step_index)
        optimizer.zero_grad()
        model(windows[torch.randint(len(windows), (BATCH_SIZE,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return time.process_time() - start_seconds


def evaluate_nanogpt(text: str, step_count: int) -> tuple[float, float]:
    """Return the held-out loss after `step_count` steps, and their CPU seconds scaled to STEP_COUNT."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    token_ids = {character: index for index, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([token_ids[character] for character in text])
    training_length = int(TRAINING_FRACTION * len(text))
    model = GPT(len(token_ids))
    cpu_seconds = train_gpt(model, tokens[:training_length], step_count) * STEP_COUNT / step_count
    held_out_windows = tokens[training_length:].unfold(0, CONTEXT_LENGTH + 1, CONTEXT_LENGTH)
    with torch.no_grad():
        total_loss = sum(model(batch).item() * len(batch) for batch in held_out_windows.split(64))
    return total_loss / len(held_out_windows), cpu_seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument(
        "--pytorch-steps", type=int, default=STEP_COUNT, help="with fewer, only nanoGPT's time is comparable"
    )
    options = parser.parse_args()
    text_path = (options.directory / "shakespeare.txt").absolute()
    with tempfile.TemporaryDirectory() as directory:
        generated_config = Path(directory, "init.yaml")
        run_minidl("init", text_path, "--out", generated_config)
        for name, config in (("init", generated_config), ("char_gpt", "char_gpt")):
            run_directory = Path(directory, name)
            training = run_minidl("train", config, f"data.path={text_path}", "--out", run_directory)
            loss = json.loads(run_minidl("eval", run_directory, "--json").stdout)["loss"]
            print(
                f"{name:10} loss {loss:.3f} {training.cpu_seconds:6.1f} CPU s for `minidl train`", flush=True
            )
    loss, cpu_seconds = evaluate_nanogpt(text_path.read_text(), options.pytorch_steps)
    print(f"{'nanoGPT':10} loss {loss:.3f} {cpu_seconds:6.1f} CPU s for the training steps")


if __name__ == "__main__":
    main()
