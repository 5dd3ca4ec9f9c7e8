"""Switch our log on inside a test, and calls that between them use every part of a line."""

import contextlib
import os
from unittest import mock

import numpy as np
import scipy.sparse

import primforge as pf
from primforge.api import dispatch


@contextlib.contextmanager
def verbose(setting, **variables):
    try:
        with mock.patch.dict(os.environ, PRIMFORGE_VERBOSE=setting, **variables):
            dispatch.reset()
            yield
    finally:
        dispatch.reset()


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


IMAGE = ones(2, 16, 5, 7)
SPARSE = scipy.sparse.eye_array(20, 30, dtype=np.float32, format="csr")
LSTM = {
    "weights": [[{"layer": ones(16, 5), "iter": ones(16, 4), "bias": ones(16)}]],
    "state": ones(1, 3, 4),
}
LSTM_TENSORS = (
    "src_layer:f32::blocked:abc::f0 src_iter:f32::blocked:abcd::f0 "
    "wei_layer:f32::blocked:abdec::f0 wei_iter:f32::blocked:abdec::f0 bias:f32::blocked:abcd::f0 "
    "dst_layer:f32::blocked:abc::f0 dst_iter:f32::blocked:abcd::f0"
)


def _network_beyond_onednn():
    rest = {"iter": ones(16, 2), "projection": ones(2, 4), "peephole": ones(3, 4)}
    weights = [[{"layer": ones(width, 16).T, **rest}] * 2 for width in (5, 4)]
    pf.rnn(
        ones(2, 3, 5), "coupled_lstm", weights, direction="bidirectional", lengths=[2, 1, 2],
        clip=0.5, save=True,
    )  # fmt: skip


def _fused_product():
    post_ops = [
        pf.post.eltwise("swish"),
        pf.post.sum(0.25),
        pf.post.prelu(ones(8)),
        pf.post.binary("add", ones(5, 8)),
    ]
    pf.matmul(
        ones(2, 5, 64), ones(64, 8, dtype="i1"), ones(8), out=ones(2, 5, 8),
        weights_scale=ones(2, 8), weights_zero_point=3, fpmath="bf16", post_ops=post_ops,
    )  # fmt: skip


# A call; its line from the kind on, without the implementation and the time; and its command.
CASES = {
    "blocked and scaled": (
        lambda: pf.reorder(IMAGE, dtype="s8", layout="nChw32c", dst_scale=ones(16, 1, 1)),
        "reorder,undef,src:f32::blocked:abcd::f0 dst:s8:p:blocked:aBcd32b::f0,"
        "attr-scales:dst:2:f32,,2x16x5x7",
        "--reorder --sdt=f32 --ddt=s8 --stag=abcd --dtag=aBcd32b --attr-scales=dst:2 2x16x5x7",
    ),
    "view": (
        lambda: pf.reorder(IMAGE[:1, ::2]),
        "reorder,undef,src:f32::blocked:abcd:560x70x7x1:f0 dst:f32::blocked:abcd::f0,,,1x8x5x7",
        "--reorder --sdt=f32 --ddt=f32 --dtag=abcd --strides=560x70x7x1: 1x8x5x7",
    ),
    "scalar": (
        lambda: pf.reorder(np.float32(3)),
        "reorder,undef,src:f32::blocked:a::f0 dst:f32::blocked:a::f0,,,1",
        "--reorder --sdt=f32 --ddt=f32 --stag=a --dtag=a 1",
    ),
    "vector on the left": (
        lambda: pf.matmul(ones(3), ones(2, 3, 4), ones(4)),
        "matmul,undef,src:f32::blocked:abc::f0 wei:f32::blocked:abc::f0 "
        "bia:f32::blocked:abc::f0_mask4 dst:f32::blocked:abc::f0,,,1x1x3:2x3x4",
        "--matmul --dt=f32:f32:f32 --stag=abc --wtag=abc --dtag=abc --bia-dt=f32 --bia_mask=4 "
        "1x1x3:2x3x4",
    ),
    "vector on the right": (
        lambda: pf.matmul(ones(2, 4, 3), ones(3), ones(4)),
        "matmul,undef,src:f32::blocked:abc::f0 wei:f32::blocked:abc::f0 "
        "bia:f32::blocked:abc::f0_mask2 dst:f32::blocked:abc::f0,,,2x4x3:1x3x1",
        "--matmul --dt=f32:f32:f32 --stag=abc --wtag=abc --dtag=abc --bia-dt=f32 --bia_mask=2 "
        "2x4x3:1x3x1",
    ),
    "groups and post-ops": (
        _fused_product,
        "matmul,undef,src:f32::blocked:abc::f0 wei:s8::blocked:abc::f0 "
        "bia:f32::blocked:abc::f0_mask4 dst:f32::blocked:abc::f0,attr-fpmath:bf16 "
        "attr-scales:wei:6:f32:32x1 attr-post-op-scales:post1:0:f32 attr-zero-points:wei:0:u8 "
        "attr-post-ops:eltwise_swish:1+sum+prelu:4+binary_add:f32:6:abc,,2x5x64:1x64x8",
        "--matmul --dt=f32:s8:f32 --stag=abc --wtag=abc --dtag=abc --bia-dt=f32 --bia_mask=4 "
        "--attr-fpmath=bf16 --attr-scales=wei:6:f32:32x1 --attr-zero-points=wei:common:1:u8 "
        "--attr-post-ops=swish:1+sum:0.5:0+prelu:4+add:f32:6:abc 2x5x64:1x64x8",
    ),
    "sparse": (
        lambda: pf.matmul(SPARSE, ones(30, 4)),
        "matmul,undef,src:f32::sparse:csr::f0 wei:f32::blocked:ab::f0 dst:f32::blocked:ab::f0,,"
        "nnz:20,20x30:30x4",
        "--matmul --dt=f32:f32:f32 --wtag=ab --dtag=ab --encoding=csr+0.966666667:: 20x30:30x4",
    ),
    "sparse, packed": (
        lambda: pf.matmul(ones(4, 30, dtype="u1"), pf.Tensor(pf.Desc.packed((30, 20), "s8", 9))),
        "matmul,undef,src:u8::blocked:ab::f0 wei:s8::sparse:packed::f0 dst:s32::blocked:ab::f0,,"
        "nnz:9,4x30:30x20",
        "--matmul --dt=u8:s8:s32 --stag=ab --dtag=ab --encoding=:packed+0.985: 4x30:30x20",
    ),
    "sparse layer": (
        lambda: pf.inner_product(ones(4, 30), SPARSE, weights_scale=ones(20, 1)),
        "inner_product,forward_inference,src:f32::blocked:ab::f0 wei:f32::sparse:csr::f0 "
        "bia:undef::undef::: dst:f32::blocked:ab::f0,attr-scales:wei:1:f32,nnz:20,mb4ic30oc20",
        "--matmul --dt=f32:f32:f32 --stag=ab --dtag=ab --encoding=:csr+0.966666667: "
        "--attr-scales=wei:2 4x30:30x20",
    ),
    "layer": (
        lambda: pf.inner_product(IMAGE, ones(10, 16, 5, 7), ones(10)),
        "inner_product,forward_inference,src:f32::blocked:abcd::f0 wei:f32::blocked:abcd::f0 "
        "bia:f32::blocked:a::f0 dst:f32::blocked:ab::f0,,,mb2ic16ih5iw7oc10",
        "--ip --dir=FWD_I --dt=f32:f32:f32 --stag=abcd --wtag=abcd --dtag=ab --bia-dt=f32 "
        "mb2ic16ih5iw7oc10",
    ),
    "dropped axes": (
        lambda: pf.reduction(IMAGE, "mean", (0, -1), post_ops=[pf.post.binary("mul", ones(5))]),
        "reduction,undef,src:f32::blocked:abcd::f0 dst:f32::blocked:abcd::f0,"
        "attr-post-ops:binary_mul:f32:4,alg:reduction_mean p:0 eps:0,2x16x5x7:1x16x5x1",
        "--reduction --alg=mean --sdt=f32 --ddt=f32 --stag=abcd --dtag=abcd "
        "--attr-post-ops=mul:f32:4 2x16x5x7:1x16x5x1",
    ),
    "default alpha": (
        lambda: pf.eltwise(ones(9), "elu"),
        "eltwise,forward_inference,data:f32::blocked:a::f0,,alg:eltwise_elu alpha:1 beta:0,9",
        "--eltwise --dir=FWD_I --alg=elu --alpha=1 --beta=0 --dt=f32 --tag=a 9",
    ),
    "eltwise that converts": (
        lambda: pf.eltwise(ones(9), "relu", dtype="u8"),
        "eltwise,forward_inference,data:f32::blocked:a::f0 dst:u8::blocked:a::f0,,"
        "alg:eltwise_relu alpha:0 beta:0,9",
        "--eltwise --dir=FWD_I --alg=relu --alpha=0 --beta=0 --dt=f32:u8 --tag=a 9",
    ),
    "broadcast": (
        lambda: pf.binary(ones(7), ones(5, 1), "mul"),
        "binary,undef,src:f32::blocked:ab::f0 src:f32::blocked:ab::f0 dst:f32::blocked:ab::f0,,"
        "alg:binary_mul,1x7:5x1",
        "--binary --alg=mul --sdt=f32:f32 --ddt=f32 --stag=ab:ab --dtag=ab 1x7:5x1",
    ),
    "scale before softmax": (
        lambda: pf.softmax(ones(4, 8), src_scale=2.0, dropout=pf.Dropout(0.1, 1)),
        "softmax,forward_inference,src:f32::blocked:ab::f0 dst:f32::blocked:ab::f0,"
        "attr-prescales:src0:0:f32 attr-dropout:undef:s64:1:0,alg:softmax_accurate axis:1,4x8",
        "--softmax --dir=FWD_I --alg=SOFTMAX --axis=1 --sdt=f32 --ddt=f32 --stag=ab --dtag=ab "
        "--attr-scales=src:common:0.5 --attr-dropout=0.5:1:undef:1:false 4x8",
    ),
    "saved statistics": (
        lambda: pf.layer_norm(ones(4, 8), ones(8), ones(8), save=True),
        "layer_normalization,forward_training,src:f32::blocked:ab::f0 dst:f32::blocked:ab::f0 "
        "stats:f32::blocked:a::f0 scale:f32::blocked:a::f0 shift:f32::blocked:a::f0,,"
        "flags:CH eps:1e-05,4x8",
        "--lnorm --dir=FWD_D --dt=f32:f32 --tag=ab:ab --stat_tag=a --ss_dt=f32 --flags=CH 4x8",
    ),
    "one scaled source": (
        lambda: pf.concat([ones(2, 3), ones(2, 4)], -1, src_scale=[None, 2.0]),
        "concat,undef,src:f32::blocked:ab::f0 src:f32::blocked:ab::f0 dst:f32::blocked:ab::f0,"
        "attr-scales:msrc1:0:f32,axis:1,2x3:2x4",
        "--concat --axis=1 --sdt=f32 --ddt=f32 --stag=ab:ab --dtag=ab "
        "--attr-scales=msrc1:common:0.5 2x3:2x4",
    ),
    "broadcast source": (
        lambda: pf.sum([ones(2, 3), ones(3)], ones(2)),
        "sum,undef,src:f32::blocked:ab::f0 src:f32::blocked:ab:0x1:f0 dst:f32::blocked:ab::f0,,"
        "scales:f32,2x3",
        "--sum --sdt=f32:f32 --ddt=f32 --stag=ab:any --dtag=ab --strides=:0x1: --scales=0.5 2x3",
    ),
    "attention": (
        lambda: pf.attention(
            ones(2, 4, 3, 8),
            ones(2, 2, 5, 8, dtype="i1"),
            ones(2, 2, 5, 6),
            causal="bottom_right",
            key_scale=ones(2, 2, 5, 2),
            value_scale=2.0,
            save=True,
        ),
        "sdpa,forward_training,query:f32::blocked:abcd::f0 key:s8::blocked:abdc::f0 "
        "val:f32::blocked:abcd::f0 dst:f32::blocked:abcd::f0,attr-scales:key:15:f32:4x1+val:0:f32,"
        "alg:softmax_accurate_inf_as_zero msk:causal_bottom_right scl:mul:f32:host,"
        "2x4x3x8:2x2x8x5:2x2x5x6",
        "--sdpa --dir=FWD_D --dt=f32:s8:f32:f32 --qtag=abcd --ktag=abdc --vtag=abcd --dtag=abcd "
        "--mask=causal_bottom_right --attr-scales=key:15:f32:4x1+val:common:0.5 "
        "2x4x3x8:2x2x8x5:2x2x5x6",
    ),
    "cache with two masks": (
        lambda: pf.attention(
            IMAGE, IMAGE, IMAGE, ones(5, dtype="?"), causal=True, kv_lengths=[3, 4]
        ),
        "sdpa,forward_inference,query:f32::blocked:abcd::f0 key:f32::blocked:abdc::f0 "
        "val:f32::blocked:abcd::f0 msk:boolean::blocked:abcd::f0_mask8 "
        "kv_lengths:s64::blocked:a::f0 dst:f32::blocked:abcd::f0,,alg:softmax_accurate_inf_as_zero "
        "msk:buffer_1d also_msk:causal_top_left scl:mul:f32:host,2x16x5x7:2x16x7x5:2x16x5x7",
        "--sdpa --dir=FWD_I --dt=f32:f32:f32:f32 --qtag=abcd --ktag=abdc --vtag=abcd --dtag=abcd "
        "--mdt=boolean --mask=buffer_1d+causal_top_left 2x16x5x7:2x16x7x5:2x16x5x7",
    ),
    "convolution": (
        lambda: pf.convolution(
            IMAGE,
            ones(4, 16, 3, 2),
            ones(4),
            strides=(1, 2),
            padding=[(2, 0), (-1, 3)],
            dilation=(2, 1),
            algorithm="auto",
        ),
        "convolution,forward_inference,src:f32::blocked:abcd::f0 wei:f32::blocked:abcd::f0 "
        "bia:f32::blocked:a::f0 dst:f32::blocked:abcd::f0,,alg:convolution_auto,"
        "mb2_ic16oc4_ih5oh3kh3sh1dh1ph2_iw7ow4kw2sw2dw0pw-1",
        "--conv --dir=FWD_I --alg=auto --dt=f32:f32:f32 --stag=abcd --wtag=abcd --dtag=abcd "
        "--bia-dt=f32 mb2_ic16oc4_ih5oh3kh3sh1dh1ph2_iw7ow4kw2sw2dw0pw-1",
    ),
    "convolution in groups": (
        lambda: pf.convolution(
            ones(1, 6, 9), ones(3, 3, 4, dtype="i1").T, groups=2, weights_scale=ones(4, 1, 1)
        ),
        "convolution,forward_inference,src:f32::blocked:abc::f0 wei:s8::blocked:dcab::f0 "
        "bia:undef::undef::: dst:f32::blocked:abc::f0,attr-scales:wei:3:f32,"
        "alg:convolution_direct,g2mb1_ic6oc4_iw9ow7kw3sw1dw0pw0",
        "--conv --dir=FWD_I --alg=direct --dt=f32:s8:f32 --stag=abc --wtag=dcab --dtag=abc "
        "--attr-scales=wei:3 g2mb1_ic6oc4_iw9ow7kw3sw1dw0pw0",
    ),
    "depthwise convolution in blocks": (
        lambda: pf.convolution(
            ones(1, 8, 9), pf.Tensor(pf.Desc((8, 1, 3), "f32", "Abc4a")), groups=8
        ),
        "convolution,forward_inference,src:f32::blocked:abc::f0 wei:f32::blocked:Abcd4a::f0 "
        "bia:undef::undef::: dst:f32::blocked:abc::f0,,"
        "alg:convolution_direct,g8mb1_ic8oc8_iw9ow7kw3sw1dw0pw0",
        "--conv --dir=FWD_I --alg=direct --dt=f32:f32:f32 --stag=abc --wtag=Abcd4a --dtag=abc "
        "g8mb1_ic8oc8_iw9ow7kw3sw1dw0pw0",
    ),
    "deconvolution in groups": (
        lambda: pf.deconvolution(
            ones(1, 4, 5),
            ones(4, 3, 3),
            strides=2,
            padding=1,
            output_padding=1,
            groups=2,
            weights_scale=ones(2, 3, 1),
        ),
        "deconvolution,forward_inference,src:f32::blocked:abc::f0 wei:f32::blocked:acbd::f0 "
        "bia:undef::undef::: dst:f32::blocked:abc::f0,attr-scales:wei:3:f32,"
        "alg:deconvolution_direct,g2mb1_ic4oc6_iw5ow10kw3sw2dw0pw1",
        "--deconv --dir=FWD_I --alg=direct --dt=f32:f32:f32 --stag=abc --wtag=acbd --dtag=abc "
        "--attr-scales=wei:3 g2mb1_ic4oc6_iw5ow10kw3sw2dw0pw1",
    ),
    "pooling that rounds up": (
        lambda: pf.pooling(IMAGE, "avg_exclude_padding", 2, ceil_mode=True),
        "pooling,forward_inference,src:f32::blocked:abcd::f0 dst:f32::blocked:abcd::f0,,"
        "alg:pooling_avg_exclude_padding,mb2ic16_ih5oh3kh2sh2dh0ph0_iw7ow4kw2sw2dw0pw0",
        "--pool --dir=FWD_I --alg=avg_np --dt=f32 --tag=abcd "
        "mb2ic16_ih5oh3kh2sh2dh0ph0_iw7ow4kw2sw2dw0pw0",
    ),
    "batch norm that converts": (
        lambda: pf.batch_norm(IMAGE, ones(16), mean=ones(16), variance=ones(16), dtype="f16"),
        "batch_normalization,forward_inference,data:f32::blocked:abcd::f0 "
        "dst:f16::blocked:abcd::f0,,flags:GC eps:1e-05,mb2ic16ih5iw7",
        "--bnorm --dir=FWD_I --dt=f32:f16 --tag=abcd --flags=GC mb2ic16ih5iw7",
    ),
    "group norm": (
        lambda: pf.group_norm(IMAGE, 4, None, ones(16), save=True),
        "group_normalization,forward_training,src:f32::blocked:abcd::f0 "
        "dst:f32::blocked:abcd::f0,,flags:H eps:1e-05,g4mb2ic16ih5iw7",
        "--gnorm --dir=FWD_D --dt=f32:f32 --tag=abcd:abcd --flags=H g4mb2ic16ih5iw7",
    ),
    "aligned corners": (
        lambda: pf.resampling(IMAGE, "linear", (9, 3), coordinates="align_corners"),
        "resampling,forward_inference,src:f32::blocked:abcd::f0 dst:f32::blocked:abcd::f0,,"
        "alg:resampling_linear coordinates:align_corners,mb2ic16_ih5oh9_iw7ow3",
        "--resampling --dir=FWD_I --alg=linear --sdt=f32 --ddt=f32 --tag=abcd "
        "mb2ic16_ih5oh9_iw7ow3",
    ),
    "slopes": (
        lambda: pf.prelu(IMAGE, ones(16, 1, 1)),
        "prelu,forward_inference,data:f32::blocked:abcd::f0 wei:f32::blocked:abcd::f0,,,"
        "2x16x5x7:1x16x1x1",
        "--prelu --dir=FWD_I --sdt=f32:f32 --stag=abcd:abcd 2x16x5x7:1x16x1x1",
    ),
    "local response": (
        lambda: pf.lrn(IMAGE, 3, beta=0.5, within_channel=True),
        "lrn,forward_inference,data:f32::blocked:abcd::f0,,alg:lrn_within_channel,"
        "mb2ic16ih5iw7ls3beta0.5",
        "--lrn --dir=FWD_I --alg=WITHIN --dt=f32 --tag=abcd mb2ic16ih5iw7ls3beta0.5",
    ),
    "network": (
        lambda: pf.rnn(ones(2, 3, 5), "lstm", **LSTM),
        f"rnn,forward_inference,{LSTM_TENSORS},,alg:vanilla_lstm "
        "direction:unidirectional_left2right activation:undef flags:,l1t2mb3sic4slc5dhc4dic4",
        "--rnn --prop=FWD_I --cfg=f32 --alg=VANILLA_LSTM --direction=left2right "
        "--tag=abc:abdec:abc --trivial-strides=true l1t2mb3sic4slc5dhc4dic4",
    ),
    "network's gradients": (
        lambda: pf.rnn_backward(
            ones(2, 3, 4), ones(2, 3, 5), "lstm", **LSTM, diff_state=ones(1, 3, 4)
        ),
        f"rnn,backward,{LSTM_TENSORS} diff_{LSTM_TENSORS.replace(' ', ' diff_')},,alg:vanilla_lstm "
        "direction:unidirectional_left2right activation:undef flags:O,l1t2mb3sic4slc5dhc4dic4",
        "--rnn --prop=BWD_DW --cfg=f32 --alg=VANILLA_LSTM --direction=left2right "
        "--tag=abc:abdec:abc --trivial-strides=true --flags=O l1t2mb3sic4slc5dhc4dic4",
    ),
    "network beyond oneDNN's": (
        _network_beyond_onednn,
        "rnn,forward_training,src_layer:f32::blocked:abc::f0 wei_layer:f32::blocked:abcde::f0 "
        "wei_iter:f32::blocked:abdec::f0 wei_peephole:f32::blocked:abcd::f0 "
        "wei_proj:f32::blocked:abdc::f0 dst_layer:f32::blocked:abc::f0 "
        "dst_iter:f32::blocked:abcd::f0 lengths:s64::blocked:a::f0,,alg:coupled_lstm "
        "direction:bidirectional_concat activation:undef flags: join:each_layer clip:0.5,"
        "l2t2mb3sic2slc5dhc4dic2",
        "--rnn --prop=FWD_D --cfg=f32 --alg=VANILLA_LSTM --direction=concat --tag=abc:abcde:abc "
        "--trivial-strides=true --with-peephole=true --with-projection=true "
        "l2t2mb3sic2slc5dhc4dic2",
    ),
    "shuffle": (
        lambda: pf.shuffle(IMAGE, 2, -3),
        "shuffle,forward_inference,data:f32::blocked:abcd::f0,,axis:1 group:8,2x16x5x7",
        "--shuffle --dir=FWD_I --dt=f32 --tag=abcd --group=8 --axis=1 2x16x5x7",
    ),
}
