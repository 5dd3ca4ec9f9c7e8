"""OpenCL C 1.2. It needs no extension but that for f64, and that only in kernels which have one."""

from primforge.targets.c_emitter import Dialect

DIALECT = Dialect(
    prelude="""\
#pragma OPENCL FP_CONTRACT OFF
typedef char s8; typedef short s16; typedef int s32; typedef long s64;
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64;
typedef float f32; typedef bool boolean;
#define as_f32(bits) as_float(bits)
#define bits_of_f32(value) as_uint(value)
#define opaque(value) (value)
f32 widen_half(u16 bits) { return vload_half(0, (const __private half*)&bits); }
u16 narrow_to_half(f32 value) {
  u16 bits; vstore_half_rte(value, 0, (__private half*)&bits); return bits;
}
""",
    double_prelude="""\
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#define as_f64(bits) as_double(bits)
#define bits_of_f64(value) as_ulong(value)
""",
    head="__kernel __attribute__((reqd_work_group_size({threads}, 1, 1))) void",
    group="get_group_id(0)",
    thread="get_local_id(0)",
    barrier="barrier(CLK_LOCAL_MEM_FENCE);",
    shared_array="__local uint4 {name}[{vectors}];",
    spaces={"global": "__global ", "shared": "__local "},
    words="(uint{count})({values})",
    single_suffix="",
    takes_buffers=True,
    parameter_bytes=1024,
)
