"""The gradients of convolution and deconvolution."""

from __future__ import annotations

from primforge.ops.backward.operation import Backward
from primforge.ops.convolution import Convolution, Deconvolution


class ConvolutionBackward(Backward):
    forward = Convolution()
    fields = ("src", "weights", "bias")


class DeconvolutionBackward(Backward):
    forward = Deconvolution()
    fields = ("src", "weights", "bias")
