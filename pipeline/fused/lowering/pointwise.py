"""Elementwise ops. Each formula gets its tensors and scalars as expressions of the dtype that it computes in."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

from pipeline.fused.ir.expressions import Expr, checked, load, maximum, minimum, where
from pipeline.fused.ir.statements import Loop, assign
from pipeline.fused.ir.views import View
from pipeline.fused.lowering.rules import RULES, Number, operand, require, rule

Formula = Callable[..., Expr]


def _scaled(x: Expr, factor: Expr) -> Expr:
    return x if factor.value == 1 else x * factor


def _rounded(name: str, x: Expr, decimals: Expr | None = None) -> Expr:
    require(decimals is None)
    return x.apply(name) if x.dtype.is_floating_point else x


def _divided(x: Expr, y: Expr, rounding: str | None = None) -> Expr:
    require(rounding != "trunc")
    return _floor_divided(x, y) if rounding else x / y


def _floor_divided(x: Expr, y: Expr) -> Expr:
    require(not x.dtype.is_floating_point)
    return where(y.eq(-1), -x, (x - _remainder(x, y)) / where(y.eq(-1) | y.eq(0), 1, y))


def _remainder(x: Expr, y: Expr) -> Expr:
    # Dividing the lowest integer by -1 would trap.
    rest = x.apply("rem", y if x.dtype.is_floating_point else checked(where(y.eq(-1), 1, y), y.ne(0), 1))
    require(x.dtype.is_signed)
    return where(rest.ne(0) & (rest < 0).ne(y < 0), rest + y, rest)


def _power(x: Expr, y: Expr) -> Expr:
    simple: dict[float | None, Callable[[], Expr]] = {1: lambda: x, 2: lambda: x * x, 3: lambda: x * x * x}
    if y.value not in simple:
        require(x.dtype.is_floating_point)
        simple = {0.5: x.sqrt, -0.5: lambda: 1 / x.sqrt(), -1: lambda: 1 / x, -2: lambda: 1 / (x * x)}
    return simple[y.value]() if y.value in simple else x.apply("pow", y)


def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def _log1p(x: Expr) -> Expr:
    # The quotient undoes the rounding of 1 + x.
    return where((total := 1 + x).eq(1) | x.eq(math.inf), x, total.log() * (x / (total - 1)))


def _expm1(x: Expr) -> Expr:
    half = (x / 2).apply("tanh")
    return where(abs(x) < 0.5, 2 * half / (1 - half), x.exp() - 1)


def _sigmoid(x: Expr) -> Expr:
    return 1 / (1 + (-x).exp())


def _sign(x: Expr) -> Expr:
    require(x.dtype != torch.bool)
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    return where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


def _nan_to_num(x: Expr, nan: Expr | None, highest: Expr | None, lowest: Expr | None) -> Expr:
    if not x.dtype.is_floating_point:
        return x
    limit = torch.finfo(x.dtype).max
    finite = where(x.eq(math.inf), highest or limit, where(x.eq(-math.inf), lowest or -limit, x))
    return where(x.is_nan(), nan or 0, finite)


def _normal_cdf(x: Expr) -> Expr:
    return 0.5 * (1 + (x * math.sqrt(0.5)).apply("erf"))


def _gelu_tanh(x: Expr) -> Expr:
    return (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).apply("tanh")


def _gelu(x: Expr, approximate: str) -> Expr:
    return x * (_normal_cdf(x) if approximate == "none" else 0.5 * (1 + _gelu_tanh(x)))


def _gelu_backward(grad: Expr, x: Expr, approximate: str) -> Expr:
    if approximate == "none":
        return grad * (_normal_cdf(x) + x * (-0.5 * x * x).exp() / math.sqrt(2 * math.pi))
    t, slope = _gelu_tanh(x), math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x)
    return grad * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * slope)


def _elu_backward(grad: Expr, alpha: Expr, scale: Expr, input_scale: Expr, is_result: Expr, x: Expr) -> Expr:
    below = x + alpha * scale if is_result.value else alpha * scale * (x * input_scale).exp()
    return grad * where(x <= 0, input_scale * below, scale)


def _softplus_backward(grad: Expr, x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return where(x * beta > threshold, grad, grad * _sigmoid(x * beta))


# These compute in the dtype of their result.
_ARITHMETIC: dict[str, Formula] = {
    "add": lambda x, y, alpha: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha: y - _scaled(x, alpha),
    "mul": Expr.__mul__,
    "div": _divided,
    "neg": Expr.__neg__,
    "abs": abs,
    "reciprocal": lambda x: 1 / x,
    "remainder": _remainder,
    "floor_divide": _floor_divided,
    "pow": _power,
    "addcmul": lambda x, y, z, value: x + value * y * z,
    "addcdiv": lambda x, y, z, value: x + value * y / z,
    "lerp": _lerp,
    **{name: partial(lambda op, x: x.apply(op), name) for name in ("exp", "log", "sqrt", "tanh", "erf", "sin", "cos")},
    "rsqrt": lambda x: 1 / x.sqrt(),
    "xlogy": lambda x, y: where(x.eq(0) & ~y.is_nan(), 0, x * y.log()),
    "log1p": _log1p,
    "expm1": _expm1,
    **{name: partial(_rounded, name) for name in ("floor", "ceil", "trunc")},
    "round": partial(_rounded, "nearbyint"),
    "sign": _sign,
    "sgn": _sign,
    "maximum": maximum,
    "minimum": minimum,
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "nan_to_num": _nan_to_num,
    "bitwise_and": Expr.__and__,
    "bitwise_or": Expr.__or__,
    "bitwise_not": Expr.__invert__,
    "logical_and": lambda x, y: x.ne(0) & y.ne(0),
    "logical_or": lambda x, y: x.ne(0) | y.ne(0),
    "logical_not": lambda x: x.eq(0),
    "relu": lambda x: where(x < 0, 0, x),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "softplus": lambda x, beta, threshold: where(x * beta > threshold, x, _log1p((x * beta).exp()) / beta),
    "softplus_backward": _softplus_backward,
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, is_result: where(x > 0, grad, grad * slope),
    "elu": lambda x, alpha, scale, input_scale: where(x > 0, x, _expm1(x * input_scale) * alpha) * scale,
    "elu_backward": _elu_backward,
    "gelu": _gelu,
    "gelu_backward": _gelu_backward,
    "silu": lambda x: x / (1 + (-x).exp()),
    "hardtanh": _clamp,
}
# These compute in the common dtype of their operands.
_PREDICATES: dict[str, Formula] = {
    "lt": Expr.__lt__,
    "le": Expr.__le__,
    "gt": Expr.__gt__,
    "ge": Expr.__ge__,
    "eq": Expr.eq,
    "ne": Expr.ne,
    **{name: _ARITHMETIC.pop(name) for name in ("logical_and", "logical_or", "logical_not")},
    "isnan": Expr.is_nan,
    "isinf": lambda x: abs(x).eq(math.inf) if x.dtype.is_floating_point else x.ne(x),
}


def _elementwise(
    formula: Formula, dtype: torch.dtype | None, out: View, *args: View | Number | str | None
) -> list[Loop]:
    given = [each if each is None or isinstance(each, str) else operand(each, dtype or out.dtype) for each in args]
    return [assign(out, formula(*given))]


def _predicate(formula: Formula, out: View, *args: View | Number) -> list[Loop]:
    stand_ins = [
        torch.empty([1] * len(each.shape), dtype=each.dtype)
        if isinstance(each, View)
        else 0.0
        if isinstance(each, Expr)
        else each
        for each in args
    ]
    return _elementwise(formula, torch.result_type(stand_ins[0], stand_ins[-1]), out, *args)


RULES.update({name: partial(_elementwise, formula, None) for name, formula in _ARITHMETIC.items()})
RULES.update({name: partial(_predicate, formula) for name, formula in _PREDICATES.items()})


@rule("where.self")
def _where(out: View, condition: View, one: View | Number, other: View) -> Iterator[Loop]:
    yield assign(out, where(operand(condition, torch.bool), operand(one, out.dtype), load(other)))


@rule("masked_fill")
def _masked_fill(out: View, x: View, mask: View, value: View | Number) -> Iterator[Loop]:
    return _where(out, mask, value, x)
