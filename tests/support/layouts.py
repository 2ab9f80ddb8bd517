"""Layouts that between them have every kind of element, scale, group and option."""

LAYOUTS = [
    "int8",
    "fp8",
    "int4",
    "int4-g128-float16-zeros",
    "int4-g64-float16-zeros",
    "int4-g12-float32",
    "int4-row-bfloat16-zeros",
    "int8-g32-bfloat16-zeros",
    "int8-g5-float16",
    "e4m3-g128-float32-xgroup",
    "e4m3-g128-e8m0",
    "e4m3-row-float32-xstatic",
    "e2m1-g32-e8m0",
    "e2m1-g16-e4m3-rowscale",
]
