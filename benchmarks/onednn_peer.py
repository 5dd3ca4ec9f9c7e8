"""A ctypes binding of oneDNN's C API (3.x, CPU engine) that takes numpy arrays.

Set ``ONEDNN_LIBRARY`` to the path of the shared library. If it ships its own libstdc++, put its
directory on ``LD_LIBRARY_PATH`` too, or numpy loads the system's first.
Each function builds one primitive::

    op = matmul(x, w, bias, post_ops=["relu"])
    op.run()                          # execute + stream wait, nothing else
    op.result()                       # a C-contiguous copy of the output
    op.impl, op.creation_seconds      # implementation name; descriptor + primitive creation

Inputs are used in place, with their own strides, so ``run()`` sees later writes to them. An input
given a layout is instead packed once at build time; ``op.packers[name].run()`` packs it again.
Four-bit inputs, scales and zero points are copied. Primitives share one stream: use one thread.

A layout is ``None`` (as the array lies; row-major for outputs), ``"any"`` (oneDNN chooses) or a
format tag such as ``"acdb"``, ``"aBcd16b"`` or ``"nhwc"``.

Attributes are keyword arguments, passed on for oneDNN to accept or refuse:

- ``scales``, ``zero_points``: map ``"src"``, ``"src1"``, ``"weights"`` or ``"dst"`` to a scalar or
  an array that broadcasts against that tensor. An axis that only divides the tensor's makes groups.
- ``post_ops``: steps in order: ``"relu"``, ``("clip", alpha, beta)``, ``("add", array)`` and other
  binary operations, or ``("sum", initial[, scale])``, which accumulates again on every run.
- ``fpmath``: a math mode such as ``"bf16"``. It also turns on decompression of integer weights.

A refusal raises ``OneDNNError``. The C API gives only a status; ``ONEDNN_VERBOSE=all`` prints why.
"""

from __future__ import annotations

import ctypes
import functools
import os
import time
from collections.abc import Mapping, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array = NDArray[Any]
Ints = int | Sequence[int]


def _enum(first: int, names: str) -> dict[str, int]:
    return {name: value for value, name in enumerate(names.split(), first)}


# Values from dnnl_common_types.h and dnnl_types.h. Data types go by their numpy/ml_dtypes names.
DATA_TYPES = _enum(
    1,
    """float16 bfloat16 float32 int32 int8 uint8 float64 bool float8_e5m2
    float8_e4m3fn int4 uint4 float8_e8m0fnu float4_e2m1fn""",
) | {"int64": 16}
ELTWISE = _enum(
    0x20,
    """relu tanh elu square abs sqrt linear soft_relu hardsigmoid logistic exp
    gelu_tanh swish log clip clip_v2 pow gelu_erf round mish hardswish""",
)
BINARY = _enum(0x1FFF0, "add mul max min div sub ge gt le lt eq ne")
REDUCTION = _enum(
    0x2FFF2,
    """max min sum mul mean norm_lp_max norm_lp_sum norm_lp_power_p_max
    norm_lp_power_p_sum""",
)
POOLING = {"max": 0x1FF, "avg_include_padding": 0x2FF, "avg_exclude_padding": 0x3FF}
_DIRECT = 1
FPMATH = _enum(0, "strict bf16 f16 any tf32")
ARGS = {"src": 1, "src1": 2, "dst": 17, "weights": 33, "bias": 41, "scale": 51, "shift": 52}
_ARG_SCALES, _ARG_ZERO_POINTS, _ARG_POST_OP = 4096, 8192, 32768
_QUERY_IMPL, _QUERY_ARG_MD = 8, 255
_CPU, _IN_ORDER, _INFERENCE, _SOFTMAX, _LOG_SOFTMAX = 1, 1, 96, 0x30000, 0x30001
_USE_SCALE, _USE_SHIFT, _RMS_NORM, _MAX_NDIMS = 0x2, 0x4, 0x20, 12
_FOUR_BIT = {"int4", "uint4", "float4_e2m1fn"}
_TAG_ALIASES = {"nchw": "abcd", "nhwc": "acdb", "nChw8c": "aBcd8b", "nChw16c": "aBcd16b"}
# Default (alpha, beta) where zeros would not give the usual function.
_ALPHA_BETA = {
    "elu": (1.0, 0.0),
    "soft_relu": (1.0, 0.0),
    "swish": (1.0, 0.0),
    "hardsigmoid": (1 / 6, 0.5),
    "hardswish": (1 / 6, 0.5),
}


class Attributes(TypedDict, total=False):
    """Primitive attributes; see the module docstring."""

    scales: Mapping[str, ArrayLike]
    zero_points: Mapping[str, ArrayLike]
    post_ops: Sequence[str | tuple[Any, ...]]
    fpmath: str


class OneDNNError(RuntimeError):
    """The C function ``call`` returned ``status``, for example ``"unimplemented"``."""

    def __init__(self, call: str, code: int) -> None:
        self.call, self.status = call, library().dnnl_status2str(code).decode()
        super().__init__(f"{call}: {self.status}")


@functools.cache
def library() -> ctypes.CDLL:
    """Load the library that ``ONEDNN_LIBRARY`` names."""
    if not (path := os.environ.get("ONEDNN_LIBRARY")):
        raise OSError("set ONEDNN_LIBRARY to the path of oneDNN's shared library")
    lib = ctypes.CDLL(path)
    lib.dnnl_status2str.restype = lib.dnnl_fmt_tag2str.restype = c_char_p
    lib.dnnl_primitive_desc_query_md.restype = c_void_p
    lib.dnnl_memory_desc_get_size.restype = c_size_t
    lib.dnnl_version.restype = ctypes.POINTER(c_int)
    return lib


def version() -> tuple[int, ...]:
    """The library's (major, minor, patch)."""
    return tuple(library().dnnl_version()[:3])


def _call(name: str, *args: Any) -> None:
    if code := getattr(library(), f"dnnl_{name}")(*args):
        raise OneDNNError(f"dnnl_{name}", code)


class _Handle(c_void_p):
    """A oneDNN object, made by ``dnnl_<create>`` and freed by ``dnnl_<kind>_destroy``."""

    def __init__(self, kind: str, create: str, *args: Any) -> None:
        super().__init__()
        self._destroy = getattr(library(), f"dnnl_{kind}_destroy")
        _call(create, byref(self), *args)

    def __del__(self) -> None:
        if self.value:
            self._destroy(self)


class _ExecArg(ctypes.Structure):
    _fields_ = (("arg", c_int), ("memory", c_void_p))


@functools.cache
def _engine() -> _Handle:
    return _Handle("engine", "engine_create", _CPU, c_size_t(0))


@functools.cache
def _stream() -> _Handle:
    return _Handle("stream", "stream_create", _engine(), _IN_ORDER)


@functools.cache
def _tags() -> dict[str, int]:
    """Format tags by name. They are numbered consecutively up to ``dnnl_format_tag_last``."""
    tags: dict[str, int] = {}
    while (name := library().dnnl_fmt_tag2str(len(tags)).decode()) != "format_tag_last":
        tags[name] = len(tags)
    return tags | {alias: tags[name] for alias, name in _TAG_ALIASES.items()}


def _dims(values: Sequence[int]) -> ctypes.Array[c_int64]:
    return (c_int64 * _MAX_NDIMS)(*values)


def _desc(shape: Sequence[int], dtype: DTypeLike, layout: str | Sequence[int] | None) -> _Handle:
    """A memory descriptor from a tag, from strides in elements, or row-major for ``None``."""
    head = len(shape), _dims(shape), DATA_TYPES[np.dtype(dtype).name]
    if isinstance(layout, str):
        return _Handle("memory_desc", "memory_desc_create_with_tag", *head, _tags()[layout])
    strides = None if layout is None else _dims(layout)
    return _Handle("memory_desc", "memory_desc_create_with_strides", *head, strides)


class _Memory:
    """A memory object, with the descriptor and the buffers that it keeps alive."""

    def __init__(self, desc: _Handle, *buffers: Array) -> None:
        if not buffers:  # Allocate, aligned to a cache line.
            size = library().dnnl_memory_desc_get_size(desc)
            raw = np.zeros(size + 64, np.uint8)
            buffers = (raw[-raw.ctypes.data % 64 :][:size],)
        self.desc, self.buffers = desc, buffers
        pointers = (c_void_p * len(buffers))(*(b.ctypes.data for b in buffers))
        self.handle = _Handle("memory", "memory_create_v2", desc, _engine(), len(buffers), pointers)


def _wrap_sparse(matrix: Any) -> _Memory:
    """A SciPy matrix in CSR or COO, with indices of 32 bits."""
    head = 2, _dims(matrix.shape), DATA_TYPES[matrix.dtype.name], c_int64(matrix.nnz)
    index = DATA_TYPES["int32"]
    if matrix.format == "csr":
        desc = _Handle("memory_desc", "memory_desc_create_with_csr_encoding", *head, index, index)
        return _Memory(desc, matrix.data, matrix.indices, matrix.indptr)
    desc = _Handle("memory_desc", "memory_desc_create_with_coo_encoding", *head, index)
    return _Memory(desc, matrix.data, matrix.row, matrix.col)


def _wrap(x: Array) -> _Memory:
    """Describe an array as it lies."""
    if hasattr(x, "nnz"):
        return _wrap_sparse(x)
    if not x.dtype.isnative or any(stride % x.itemsize for stride in x.strides):
        raise ValueError("arrays need native byte order and whole-element strides")
    if x.dtype.name in _FOUR_BIT:  # One value a byte in numpy, two in oneDNN.
        nibbles = np.pad(x.ravel().view(np.uint8) & 15, (0, x.size % 2))
        return _Memory(_desc(x.shape, x.dtype, None), nibbles[::2] | nibbles[1::2] << 4)
    strides = None if x.flags.c_contiguous else [stride // x.itemsize for stride in x.strides]
    return _Memory(_desc(x.shape, x.dtype, strides), x)


class Primitive:
    """A created primitive with its arguments bound."""

    def __init__(
        self,
        desc: _Handle,
        seconds: float,
        args: Mapping[int, _Memory],
        shape: Sequence[int],
        dtype: DTypeLike,
    ) -> None:
        start = time.perf_counter()
        primitive = _Handle("primitive", "primitive_create", desc)
        self.creation_seconds = seconds + time.perf_counter() - start
        name = c_char_p()
        _call("primitive_desc_query", desc, _QUERY_IMPL, 0, byref(name))
        self.impl = (name.value or b"").decode()
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.packers: dict[str, Primitive] = {}
        self._args, self._stream, self._wait = args, _stream(), library().dnnl_stream_wait
        array = (_ExecArg * len(args))(*(_ExecArg(k, mem.handle) for k, mem in args.items()))
        self._execute = functools.partial(
            library().dnnl_primitive_execute, primitive, self._stream, len(args), array
        )

    def run(self) -> Primitive:
        """Execute once and wait for the stream."""
        if code := self._execute() or self._wait(self._stream):
            raise OneDNNError("dnnl_primitive_execute", code)
        return self

    def result(self) -> Array:
        """The output of the latest run, as a new C-contiguous array."""
        dst, plain = self._args[ARGS["dst"]], _desc(self.shape, self.dtype, None)
        if not library().dnnl_memory_desc_equal(dst.desc, plain):
            source, dst = dst, _Memory(plain)
            _copy(source, dst, self.shape, self.dtype).run()
        raw = dst.buffers[0]
        if self.dtype.name in _FOUR_BIT:
            raw = np.stack([raw & 15, raw >> 4], -1).ravel()[: int(np.prod(self.shape))]
        return raw.view(self.dtype).reshape(self.shape).copy()


def _copy(src: _Memory, dst: _Memory, shape: Sequence[int], dtype: DTypeLike) -> Primitive:
    desc = _Handle(
        "primitive_desc",
        "reorder_primitive_desc_create",
        src.desc,
        _engine(),
        dst.desc,
        _engine(),
        None,
    )
    return Primitive(desc, 0.0, {ARGS["src"]: src, ARGS["dst"]: dst}, shape, dtype)


class _Builder:
    """Collects one primitive's tensors; ``builder[name]`` is a descriptor, or None if absent."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike | None,
        layouts: Mapping[str, str | None],
        **inputs: Any,
    ) -> None:
        self.inputs = {name: x for name, x in inputs.items() if x is not None}
        self.dtype = np.dtype(inputs["src"].dtype if dtype is None else dtype)
        self.shapes = {name: x.shape for name, x in self.inputs.items()} | {"dst": tuple(shape)}
        self.args = {ARGS[name]: _wrap(x) for name, x in self.inputs.items()}
        self.wanted = {
            name: _desc(x.shape, x.dtype, layouts[name])
            for name, x in self.inputs.items()
            if layouts.get(name)
        }
        self.wanted["dst"] = _desc(shape, self.dtype, layouts.get("dst"))
        self.initial: Array | None = None

    def __getitem__(self, name: str) -> _Handle | None:
        if name in self.wanted:
            return self.wanted[name]
        return self.args[ARGS[name]].desc if name in self.inputs else None

    def _quantize(self, attr: _Handle, kind: str, name: str, value: ArrayLike) -> None:
        flag, default = (_ARG_SCALES, "f4") if kind == "scales" else (_ARG_ZERO_POINTS, "i4")
        values, shape = np.asarray(value), self.shapes[name]
        if values.dtype.name in ("float64", "int64"):
            values = values.astype(default)
        counts = (1,) * (len(shape) - values.ndim) + values.shape
        if len(counts) != len(shape) or any(
            size % n for size, n in zip(shape, counts, strict=True)
        ):
            raise ValueError(f"{name} {kind} of shape {values.shape} do not fit {shape}")
        mask = sum(1 << axis for axis, n in enumerate(counts) if n > 1)
        groups = []
        if any(1 < n < size for size, n in zip(shape[:-2], counts, strict=False)):
            raise ValueError("only the last two axes can be grouped")
        if any(1 < n < size for size, n in zip(shape, counts, strict=True)):
            mask, groups = mask | 3 << len(shape) - 2, [shape[i] // counts[i] for i in (-2, -1)]
        elif mask and len(shape) > len(self.shapes["src"]):  # A grouped convolution's weights.
            mask |= 3
        _call(
            f"primitive_attr_set_{kind}",
            attr,
            ARGS[name],
            mask,
            len(groups),
            _dims(groups),
            DATA_TYPES[values.dtype.name],
        )
        self.args[flag | ARGS[name]] = _wrap(values.flatten())

    def _append(self, chain: _Handle, index: int, name: str, *params: Any) -> None:
        if name == "sum":
            self.initial = np.broadcast_to(params[0], self.shapes["dst"]).astype(self.dtype, "C")
            _call("post_ops_append_sum", chain, c_float(params[1] if params[1:] else 1), 0, 0)
        elif name in BINARY:
            other = _wrap(_with_rank(params[0], len(self.shapes["dst"])))
            _call("post_ops_append_binary", chain, BINARY[name], other.desc)
            self.args[_ARG_POST_OP * (index + 1) | ARGS["src1"]] = other
        else:
            _call("post_ops_append_eltwise", chain, ELTWISE[name], *_alpha_beta(name, params))

    def _attr(self, attrs: Attributes) -> _Handle:
        if unknown := attrs.keys() - Attributes.__optional_keys__:
            raise TypeError(f"unknown arguments: {sorted(unknown)}")
        attr = _Handle("primitive_attr", "primitive_attr_create")
        for name, value in attrs.get("scales", {}).items():
            self._quantize(attr, "scales", name, value)
        for name, value in attrs.get("zero_points", {}).items():
            self._quantize(attr, "zero_points", name, value)
        chain = _Handle("post_ops", "post_ops_create")
        for index, step in enumerate(attrs.get("post_ops", ())):
            self._append(chain, index, *((step,) if isinstance(step, str) else step))
        _call("primitive_attr_set_post_ops", attr, chain)
        if "fpmath" in attrs:
            _call("primitive_attr_set_fpmath_mode_v2", attr, FPMATH[attrs["fpmath"]], 1)
        return attr

    def build(self, kind: str, attrs: Attributes, *params: Any) -> Primitive:
        """Create the primitive from ``params``, allocate its output and pack its inputs."""
        attr = self._attr(attrs)
        start = time.perf_counter()
        desc = _Handle("primitive_desc", f"{kind}_primitive_desc_create", *params, attr)
        seconds = time.perf_counter() - start
        packers = {}
        for name in self.wanted:
            chosen = library().dnnl_primitive_desc_query_md(desc, _QUERY_ARG_MD, ARGS[name])
            memory = _Memory(_Handle("memory_desc", "memory_desc_clone", c_void_p(chosen)))
            if name != "dst":
                x = self.inputs[name]
                packers[name] = _copy(self.args[ARGS[name]], memory, x.shape, x.dtype).run()
            elif self.initial is not None:
                _copy(_wrap(self.initial), memory, self.initial.shape, self.dtype).run()
            self.args[ARGS[name]] = memory
        op = Primitive(desc, seconds, self.args, self.shapes["dst"], self.dtype)
        op.packers = packers
        return op


def _with_rank(x: Array, rank: int) -> Array:
    return x if x.ndim >= rank else x.reshape((1,) * (rank - x.ndim) + x.shape)


def _alpha_beta(name: str, given: Sequence[float]) -> list[c_float]:
    return [c_float(v) for v in (*given, *_ALPHA_BETA.get(name, (0.0, 0.0))[len(given) :])]


def reorder(
    src: Array,
    dtype: DTypeLike | None = None,
    layout: str | None = None,
    *,
    src_layout: str | None = None,
    **attrs: Unpack[Attributes],
) -> Primitive:
    """Convert type and layout: ``(src - zp_src) * scale_src / scale_dst + zp_dst``."""
    builder = _Builder(src.shape, dtype, {"src": src_layout, "dst": layout}, src=src)
    return builder.build("reorder", attrs, builder["src"], _engine(), builder["dst"], _engine())


def matmul(
    src: Array,
    weights: Array,
    bias: Array | None = None,
    *,
    dtype: DTypeLike | None = None,
    weights_layout: str | None = None,
    layout: str | None = None,
    **attrs: Unpack[Attributes],
) -> Primitive:
    """``src @ weights + bias``.

    ``weights_layout="any"`` pre-packs the weights. Eight-bit integer sources default to int32.
    """
    rank = max(src.ndim, weights.ndim, 2)
    src, weights = _with_rank(src, rank), _with_rank(weights, rank)
    batch = np.broadcast_shapes(src.shape[:-2], weights.shape[:-2])
    dtype = np.int32 if dtype is None and src.dtype.kind in "iu" else dtype
    builder = _Builder(
        (*batch, src.shape[-2], weights.shape[-1]),
        dtype,
        {"weights": weights_layout, "dst": layout},
        src=src,
        weights=weights,
        bias=None if bias is None else _with_rank(bias, rank),
    )
    return builder.build(
        "matmul",
        attrs,
        _engine(),
        builder["src"],
        builder["weights"],
        builder["bias"],
        builder["dst"],
    )


def reduction(
    src: Array,
    kind: str,
    axes: Ints,
    *,
    p: float = 2.0,
    eps: float = 0.0,
    dtype: DTypeLike | None = None,
    src_layout: str | None = None,
    **attrs: Unpack[Attributes],
) -> Primitive:
    """Reduce over ``axes``, which stay with length 1. ``p`` and ``eps`` are for the norms."""
    shape = list(src.shape)
    for axis in [axes] if isinstance(axes, int) else axes:
        shape[axis] = 1
    builder = _Builder(shape, dtype, {"src": src_layout, "dst": "any"}, src=src)
    return builder.build(
        "reduction",
        attrs,
        _engine(),
        REDUCTION[kind],
        builder["src"],
        builder["dst"],
        c_float(p),
        c_float(eps),
    )


def softmax(
    src: Array,
    axis: int = -1,
    *,
    log: bool = False,
    dtype: DTypeLike | None = None,
    **attrs: Unpack[Attributes],
) -> Primitive:
    """Softmax, or log-softmax, along ``axis``."""
    builder = _Builder(src.shape, dtype, {"dst": "any"}, src=src)
    return builder.build(
        "softmax_forward",
        attrs,
        _engine(),
        _INFERENCE,
        _LOG_SOFTMAX if log else _SOFTMAX,
        builder["src"],
        builder["dst"],
        range(src.ndim)[axis],
    )


def layer_norm(
    src: Array,
    scale: Array | None = None,
    shift: Array | None = None,
    *,
    eps: float = 1e-5,
    rms: bool = False,
    dtype: DTypeLike | None = None,
    **attrs: Unpack[Attributes],
) -> Primitive:
    """Layer or RMS normalization over the last axis, with float32 ``scale`` and ``shift``."""
    for x in (scale, shift):
        if x is not None and (x.dtype.char, x.shape, x.strides) != ("f", src.shape[-1:], (4,)):
            raise ValueError("scale and shift must be contiguous float32, as long as the last axis")
    flags = _USE_SCALE * (scale is not None) | _USE_SHIFT * (shift is not None) | _RMS_NORM * rms
    builder = _Builder(src.shape, dtype, {"dst": "any"}, src=src, scale=scale, shift=shift)
    return builder.build(
        "layer_normalization_forward",
        attrs,
        _engine(),
        _INFERENCE,
        builder["src"],
        builder["dst"],
        None,
        c_float(eps),
        flags,
    )


def eltwise(src: Array, kind: str, *alpha_beta: float, **attrs: Unpack[Attributes]) -> Primitive:
    """Apply one of ``ELTWISE``, optionally with oneDNN's ``alpha`` and ``beta``."""
    builder = _Builder(src.shape, None, {"dst": "any"}, src=src)
    return builder.build(
        "eltwise_forward",
        attrs,
        _engine(),
        _INFERENCE,
        ELTWISE[kind],
        builder["src"],
        builder["dst"],
        *_alpha_beta(kind, alpha_beta),
    )


def binary(
    src: Array,
    src1: Array,
    kind: str,
    *,
    dtype: DTypeLike | None = None,
    **attrs: Unpack[Attributes],
) -> Primitive:
    """Apply one of ``BINARY``, with broadcasting."""
    shape = np.broadcast_shapes(src.shape, src1.shape)
    builder = _Builder(
        shape,
        dtype,
        {"dst": "any"},
        src=_with_rank(src, len(shape)),
        src1=_with_rank(src1, len(shape)),
    )
    return builder.build(
        "binary", attrs, _engine(), BINARY[kind], builder["src"], builder["src1"], builder["dst"]
    )


def _window(src: Array, kernel: int, stride: int, padding: int) -> tuple[list[int], list[Any]]:
    """The result's spatial sizes; then strides, dilations (0 is dense) and both paddings."""
    sizes = [(size + 2 * padding - kernel) // stride + 1 for size in src.shape[2:]]
    return sizes, [_dims([each] * len(sizes)) for each in (stride, 0, padding, padding)]


def convolution(
    src: Array,
    weights: Array,
    bias: Array,
    *,
    stride: int,
    padding: int,
    groups: int,
    layout: str = "any",
    **attrs: Unpack[Attributes],
) -> Primitive:
    """To f32, with a square kernel. `layout` is of the source and the result."""
    sizes, window = _window(src, weights.shape[-1], stride, padding)
    shape = (len(src), len(weights), *sizes)
    if groups > 1:  # oneDNN gives the groups an axis of their own.
        weights = weights.reshape(groups, -1, *weights.shape[1:])
        attrs["scales"] = {
            name: np.reshape(scale, (groups, -1, *np.shape(scale)[1:]))
            for name, scale in attrs.get("scales", {}).items()
        }
    layouts = {"src": layout, "weights": "any", "dst": layout}
    builder = _Builder(shape, np.float32, layouts, src=src, weights=weights, bias=bias)
    tensors = [builder[name] for name in ("src", "weights", "bias", "dst")]
    return builder.build(
        "convolution_forward", attrs, _engine(), _INFERENCE, _DIRECT, *tensors, *window
    )


def pooling(src: Array, kind: str, kernel: int, stride: int, padding: int) -> Primitive:
    sizes, (strides, *rest) = _window(src, kernel, stride, padding)
    builder = _Builder((*src.shape[:2], *sizes), None, {"dst": "any"}, src=src)
    head = _engine(), _INFERENCE, POOLING[kind], builder["src"], builder["dst"]
    return builder.build("pooling_forward", {}, *head, strides, _dims([kernel] * len(sizes)), *rest)
