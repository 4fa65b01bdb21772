"""A custom activation with a Cython kernel. Building it requires Cython, setuptools and a C compiler.

cythonize -i examples/cython_layer/softsign_kernel.pyx
minidl train examples/cython_layer/softsign.yaml --plugin examples/cython_layer/softsign.py
"""

import softsign_kernel

import minidl


@minidl.register_layer("softsign")
class Softsign(minidl.Layer):
    """The softsign activation, x / (1 + |x|)."""

    activation = True  # so that `act: softsign` works too

    def setup(self, shape):
        return shape

    def forward(self, x):
        y = self.buffer(x.shape)  # reuses the same memory at every step
        softsign_kernel.forward(x.ravel(), y.ravel())
        return y

    def backward(self, dy, x):
        dx = self.buffer(x.shape)
        softsign_kernel.backward(dy.ravel(), x.ravel(), dx.ravel())
        return dx
