"""Identifiers that no OpenCL C compiler has a meaning for."""

import re

from .render import Names

_SCALARS = "bool char uchar short ushort int uint long ulong half float double quad ulonglong"
_WORDS = """
    auto break case const continue default do else enum extern for goto if inline register restrict return signed sizeof
    static struct switch typedef union unsigned void volatile while asm typeof true false main defined complex imaginary
    global local constant private generic kernel kernel_exec read_only write_only read_write uniform pipe vec_step
    size_t ptrdiff_t intptr_t uintptr_t event_t sampler_t queue_t ndrange_t reserve_id_t clk_event_t clk_profiling_info
    kernel_enqueue_flags_t linux unix i386 mips sparc sun vector pixel

    acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi cbrt ceil copysign cos cosh cospi erf erfc exp
    exp10 exp2 expm1 fabs fdim floor fma fmax fmin fmod fract frexp hypot ilogb ldexp lgamma lgamma_r log log10 log1p
    log2 logb mad maxmag minmag modf nan nextafter pow pown powr remainder remquo rint rootn round rsqrt sin sincos sinh
    sinpi sqrt tan tanh tanpi tgamma trunc abs abs_diff add_sat clamp clz ctz hadd mad24 mad_hi mad_sat max min mul24
    mul_hi popcount rhadd rotate sub_sat upsample degrees mix radians sign smoothstep step cross distance dot
    fast_distance fast_length fast_normalize length normalize all any bitselect isequal isfinite isgreater
    isgreaterequal isinf isless islessequal islessgreater isnan isnormal isnotequal isordered isunordered select signbit
    shuffle shuffle2 barrier mem_fence read_mem_fence write_mem_fence prefetch printf wait_group_events to_global
    to_local to_private as_intptr_t as_ptrdiff_t as_size_t as_uintptr_t capture_event_profiling_info create_user_event
    enqueue_kernel enqueue_marker is_valid_event is_valid_reserve_id ndrange_1D ndrange_2D ndrange_3D release_event
    retain_event set_user_event_status read_pipe write_pipe

    table first_job jobs job launch_tile candidates middle item tile row column repeat active_lanes block_max
"""
_TAKEN = frozenset(_WORDS.split())

_TYPE = f"({'|'.join(_SCALARS.split())})" + r"(\d+(x\d+)?)?"
# Types, the templates' functions, and the families that each version and vendor adds to.
_FAMILIES = re.compile(
    rf"{_TYPE}$|(as|convert|load|store|gather|scatter|shared|reduce_add|reduce_max)_{_TYPE}(_|$)|image\dd_"
    r"|half_(cos|divide|exp|log|powr|recip|rsqrt|sin|sqrt|tan)|v(load|store)|(read|write)_image|memory_(order|scope)"
    r"|(cl|cles|get|native|atom|atomic|async|work_group|sub_group|intel|amd|arm|pocl)_"
)
_MACRO = re.compile(r"[A-Z][A-Z0-9]*[A-Z_]")


class OpenclNames(Names):
    def __init__(self) -> None:
        super().__init__(_TAKEN)

    def fresh(self, label: str) -> str:
        stem = Names().fresh(label)
        stem = stem.lower() if _MACRO.match(stem) else stem
        # A suffix, which tells equal names apart, must not move a name into a family either.
        return super().fresh(f"my_{stem}" if _FAMILIES.match(stem) or _FAMILIES.match(f"{stem}_2") else stem)
