"""Models and how they learn: losses, optimizers, the training loop, evaluation and saved files."""
