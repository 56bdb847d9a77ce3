"""Elementwise mathematics, accurate over the whole range.

Every function takes `backend`. The default is "xla" on every device: it is as fast as a kernel
here, and fuses these ops with their neighbours.
"""

from jaxops._ops.math import api as _api
from jaxops._ops.math.api import as_strided, cast, clamp, full, relu_backward, threshold
from jaxops._ops.row_max.api import row_max

abs = _api.unary("abs")
sign = _api.unary("sign")
square = _api.unary("square")
sqrt = _api.unary("sqrt")
exp = _api.unary("exp")
log = _api.unary("log")
erf = _api.unary("erf")
ceil = _api.unary("ceil")
floor = _api.unary("floor")
round = _api.unary("round", "The nearest integer, with halves away from zero")
round_even = _api.unary("round_even", "The nearest integer, with halves to even")
sigmoid = _api.unary("sigmoid", "`1 / (1 + exp(-x))`")
softplus = _api.unary("softplus", "`log(1 + exp(x))`")
softsign = _api.unary("softsign", "`x / (1 + abs(x))`")
relu = _api.unary("relu", "`maximum(x, 0)`")
sin = _api.unary("sin")
cos = _api.unary("cos")
tan = _api.unary("tan")
asin = _api.unary("asin")
acos = _api.unary("acos")
atan = _api.unary("atan")
sinh = _api.unary("sinh")
cosh = _api.unary("cosh")
tanh = _api.unary("tanh")
asinh = _api.unary("asinh")
acosh = _api.unary("acosh")
atanh = _api.unary("atanh")

add = _api.binary("add", "x + y")
subtract = _api.binary("subtract", "x - y")
multiply = _api.binary("multiply", "x * y")
divide = _api.binary("divide", "x / y")
power = _api.binary("power", "x ** y")

greater = _api.comparison("greater", "x > y")
greater_equal = _api.comparison("greater_equal", "x >= y")
less = _api.comparison("less", "x < y")
less_equal = _api.comparison("less_equal", "x <= y")
equal = _api.comparison("equal", "x == y")

__all__ = [
    "abs",
    "acos",
    "acosh",
    "add",
    "as_strided",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "cast",
    "ceil",
    "clamp",
    "cos",
    "cosh",
    "divide",
    "equal",
    "erf",
    "exp",
    "floor",
    "full",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "log",
    "multiply",
    "power",
    "relu",
    "relu_backward",
    "round",
    "round_even",
    "row_max",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "softplus",
    "softsign",
    "sqrt",
    "square",
    "subtract",
    "tan",
    "tanh",
    "threshold",
]
