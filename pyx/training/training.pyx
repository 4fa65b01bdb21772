"""The kernels at the end of a training step: losses and optimizers. They share a module to keep the build short."""
include "losses.pxi"
include "ctc.pxi"
include "optimizers.pxi"
