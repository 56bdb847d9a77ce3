"""The casts and products as kernels, on arrays of any rank.

An array's first dimensions are its rows and the others its columns. Devices that share a line
agree on its factor, so no result depends on the sharding.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxops._core import op
from jaxops._core.kernel import Kernel
from jaxops._core.plan import Dims, Options, Result, Route, Shard, Split, agreed
from jaxops._ops.activation.choice import Activation
from jaxops._ops.activation.xla import Drop
from jaxops._ops.fp8 import cuda, xla
from jaxops._ops.fp8.recipe import CODE, Casts, Quantized
from jaxops._ops.fp8.sheet import Gradients, Hidden, Sheet, Wanted

MOST = 3  # arrays in one call
_NO_PALLAS = "fp8 has no Pallas kernels."
Role = Literal["input", "weights", "cotangents"]
# The module for floats of these dtypes and widths.
Choose = Callable[[Sequence[Any], Sequence[int]], ModuleType]


def choose(
    backend: str,
    shard: Shard,
    dtypes: Sequence[Any],
    widths: Sequence[int],
    has_kernel: bool = False,
) -> ModuleType:
    """`has_kernel` says that the caller runs some other kernel of the backend in any case."""
    if backend == "xla":
        return xla
    reason = _NO_PALLAS if backend == "pallas" else cuda.obstacle(shard, dtypes, widths)
    if reason is None:
        return cuda
    reason += " XLA's casts and products may be slower than bfloat16: time quantize=None too."
    shard.take(Route("fp8 by XLA", reason, has_kernel, warns=True))
    return xla


def kernel_of(name: str, function: Callable[..., Any], **options: Any) -> Kernel:
    """Its backends call `function(choose, shard, ...)`, which returns a pytree of the results."""

    def run(backend: str, shard: Shard, **arguments: Any) -> list[jax.Array]:
        chooser = functools.partial(choose, backend, shard)
        found = jax.tree.leaves(function(chooser, shard, **arguments))
        return [x.reshape(like.shape) for x, like in zip(found, shard.results, strict=False)]

    backends: Any = {name: functools.partial(run, name) for name in ("xla", "pallas", "cuda")}
    return Kernel(name, **backends, by_shard=True, **options)


def _numbered(name: str, arrays: Sequence[Any], dims: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}{i}": Split(x, dims) for i, x in enumerate(arrays)}


def _listed(name: str, operands: dict[str, Any]) -> list[jax.Array]:
    return [operands[f"{name}{i}"] for i in range(MOST) if f"{name}{i}" in operands]


def _matrix(x: jax.Array, lead: int, stack: int = 0) -> jax.Array:
    return x.reshape(*x.shape[:stack], math.prod(x.shape[stack:lead]), math.prod(x.shape[lead:]))


def _flat(x: jax.Array | None) -> Any:
    return None if x is None else x.ravel()


@dataclasses.dataclass(frozen=True)
class _Types:
    """The results of casts, of arrays with these dimensions."""

    dims: Dims
    lead: int
    stack: int = 0  # so many of the first dimensions number matrices
    rounds: bool = True

    def _picked(self, x: jax.Array, numbers: Sequence[int], dtype: Any) -> Result:
        shape, dims = tuple(x.shape[i] for i in numbers), tuple(self.dims[i] for i in numbers)
        return Result(shape, dtype if self.rounds else jnp.float32, dims, agreed)

    def by_row(self, arrays: Sequence[jax.Array]) -> list[Result]:
        """The codes of each, then their factors."""
        codes = [self._picked(x, range(x.ndim), CODE) for x in arrays]
        return codes + [self._picked(x, range(self.lead), jnp.float32) for x in arrays[:1]]

    def by_column(self, arrays: Sequence[jax.Array]) -> list[Result]:
        """The codes and the factors of each."""
        lines = [*range(self.stack), *range(self.lead, len(self.dims))]
        parts = ([*lines, *range(self.stack, self.lead)], CODE), (lines, jnp.float32)
        return [self._picked(x, *part) for x in arrays for part in parts]


def _joined(by_row: Sequence[Quantized]) -> list[jax.Array]:
    """In the order of `_Types.by_row`."""
    return [*(x.codes for x in by_row), *(x.factors for x in by_row[:1])]


def _take_rows(found: Iterator[jax.Array], count: int) -> list[Quantized]:
    codes = [next(found) for _ in range(count)]
    return [Quantized(x, factors) for factors in [next(found)] for x in codes] if count else []


def _take_each(found: Iterator[jax.Array], count: int) -> list[Quantized]:
    return [Quantized(next(found), next(found)) for _ in range(count)]


def _cast(
    choose: Choose, shard: Shard, *, role: Role, types: _Types, by_row: bool, **operands: Any
) -> Any:
    arrays = [_matrix(x, types.lead, types.stack) for x in _listed("array", operands)]
    widths = [x.shape[-1] for x in arrays] + [arrays[0].shape[-2]] * (role == "weights")
    backend = choose([x.dtype for x in arrays], widths)
    dims: Any = types.dims[types.stack : types.lead], types.dims[types.lead :]
    sheet = Sheet.of(shard, *dims, rounds=types.rounds)
    if role == "weights":
        casts = backend.cast_weights(sheet, arrays, len(shard.results) > 2 * len(arrays))
        return casts.by_column, _joined(casts.by_row)
    if role == "input":
        casts = backend.cast_input(sheet, arrays[0], True, len(shard.results) > 2)
    else:
        casts = backend.cast_cotangents(sheet, arrays, by_row, _flat(operands["evening"]))
    return _joined(casts.by_row), casts.by_column


_CAST = kernel_of("fp8_cast", _cast, main="array0", trims=True)


def cast_input(options: Options, x: jax.Array, lead: int, saves: bool = True) -> Casts:
    """For the forward product by row, and if it `saves`, for the weights' gradient by column."""
    types = _Types(tuple(range(x.ndim)), lead)
    results = types.by_row([x]) + types.by_column([x] * saves)
    operands = _numbered("array", [x], types.dims)
    found = iter(_CAST(options, operands, results, role="input", types=types, by_row=True))
    return Casts(_take_rows(found, 1), _take_each(found, saves))


def cast_weights(
    options: Options, matrices: Sequence[jax.Array], lead: int, saves: bool = True, stack: Dims = ()
) -> Casts:
    """For the forward products by column, and if it `saves`, for the input's gradient by row.

    `stack` numbers the first dimensions, if those hold several matrices.
    """
    types = _Types((*stack, *range(len(stack), matrices[0].ndim)), lead, len(stack))
    results = types.by_column(matrices) + types.by_row([*matrices] * saves)
    operands = _numbered("array", matrices, types.dims)
    found = iter(_CAST(options, operands, results, role="weights", types=types, by_row=True))
    by_column = _take_each(found, len(matrices))
    return Casts(_take_rows(found, len(matrices) * saves), by_column)


def cast_cotangents(
    options: Options, dys: Sequence[jax.Array], lead: int, by_row: bool, evening: jax.Array | None
) -> Casts:
    """For the input's gradient and, given the input's factors, for the weights'."""
    types = _Types(tuple(range(dys[0].ndim)), lead, rounds=not op.is_transposed(options))
    rows, columns = dys if by_row else [], [] if evening is None else dys
    operands = dict(_numbered("array", dys, types.dims), evening=Split(evening, range(lead)))
    results = types.by_row(rows) + types.by_column(columns)
    found = iter(_CAST(options, operands, results, role="cotangents", types=types, by_row=by_row))
    return Casts(_take_rows(found, len(rows)), _take_each(found, len(columns)))


def _product(choose: Choose, shard: Shard, **operands: Any) -> Any:
    rows, factors = operands["row_factors"], _listed("factors", operands)
    lefts = [Quantized(_matrix(x, rows.ndim), rows.ravel()) for x in _listed("left", operands)]
    rights = [
        Quantized(_matrix(x, own.ndim), own.ravel())
        for x, own in zip(_listed("right", operands), factors * MOST, strict=False)
    ]
    dtype = shard.results[0].dtype
    backend = choose([dtype], [own.size for own in factors])
    if len(lefts) > 1:
        return backend.sum_of_products(lefts, rights, dtype)
    return backend.products(lefts[0], rights, dtype)


_PRODUCT = kernel_of("fp8_product", _product, main="left0")


def multiply(
    options: Options,
    lefts: Sequence[Quantized],
    rights: Sequence[Quantized],
    dtype: Any,
    spec: PartitionSpec | None = None,
) -> Sequence[jax.Array]:
    """One left times each right, or the sum of each left times its right.

    On Explicit axes, the results are split as `spec` says.
    """
    row_factors = lefts[0].factors
    factors = [right.factors for right in (rights[:1] if len(lefts) > 1 else rights)]
    lead, rank = row_factors.ndim, row_factors.ndim + factors[0].ndim
    rows, columns = range(lead), range(lead, rank)
    terms = range(rank, rank + lefts[0].codes.ndim - lead)
    operands = dict(row_factors=Split(row_factors, rows)) | _numbered("factors", factors, columns)
    operands |= _numbered("left", [left.codes for left in lefts], (*rows, *terms))
    operands |= _numbered("right", [right.codes for right in rights], (*columns, *terms))
    results = [Result((*row_factors.shape, *x.shape), dtype, tuple(range(rank))) for x in factors]
    return _PRODUCT(dataclasses.replace(options, out_sharding=spec), operands, results)


def _place(shard: Shard, z: jax.Array, rounds: bool = True, **layer: Any) -> tuple[Sheet, Hidden]:
    sheet = Sheet.of(shard, range(z.ndim - 1), [z.ndim - 1], rounds=rounds)
    return sheet, Hidden(shard, z.shape, layer["activation"], layer["drop"])


def _hidden(choose: Choose, shard: Shard, *, plain: bool, **operands: Any) -> Any:
    z, biases = operands["product0"], [operands["bias0"], operands["bias1"]]
    products = [_matrix(x, z.ndim - 1) for x in _listed("product", operands)]
    saves = len(shard.results) > (1 if plain else 2)
    backend = choose([z.dtype], z.shape[-1:])
    return backend.hidden(*_place(shard, z, **operands), products, biases, saves=saves, plain=plain)


_HIDDEN = kernel_of("fp8_hidden", _hidden, main="product0", trims=True)


def hidden(
    options: Options,
    products: Sequence[jax.Array],
    biases: Sequence[jax.Array | None],
    drop: Drop | None,
    activation: Activation,
    plain: bool,
    saves: bool,
) -> tuple[Any, list[Quantized]]:
    """A hidden layer's value, cast by row unless `plain`, and what it `saves`."""
    z = products[0]
    types = _Types(tuple(range(z.ndim)), z.ndim - 1)
    operands = _numbered("product", products, types.dims) | _numbered("bias", biases, [types.lead])
    results = [Result(z.shape, z.dtype, types.dims)] if plain else types.by_row([z])
    results += types.by_row([z]) * len(products) * saves
    params: Any = dict(activation=activation, plain=plain)
    found = iter(_HIDDEN(options, dict(operands, drop=drop), results, **params))
    value = next(found) if plain else _take_rows(found, 1)[0]
    return value, _take_each(found, len(products) * saves)


def _hidden_backward(choose: Choose, shard: Shard, *, by_row: bool, sums: bool, **rest: Any) -> Any:
    above, lead = rest["above"], rest["above"].ndim - 1
    pairs = zip(_listed("codes", rest), _listed("factors", rest), strict=True)
    saved = [Quantized(_matrix(codes, lead), factors.ravel()) for codes, factors in pairs]
    wanted = Wanted(by_row, _flat(rest["evening0"]), _flat(rest["evening1"]), sums)
    backend = choose([above.dtype], above.shape[-1:])
    found = backend.hidden_backward(
        *_place(shard, above, **rest), _matrix(above, lead), saved, wanted
    )
    return _joined(found.casts.by_row), found.casts.by_column, found.value, found.sums


_HIDDEN_BACKWARD = kernel_of("fp8_hidden_backward", _hidden_backward, main="above")


def hidden_backward(
    options: Options,
    above: jax.Array,
    saved: Sequence[Quantized],
    wanted: Wanted,
    drop: Drop | None,
    activation: Activation,
) -> Gradients:
    """The casts of a hidden layer's gradients, from that of its value."""
    types = _Types(tuple(range(above.ndim)), above.ndim - 1, rounds=not op.is_transposed(options))
    rows = range(types.lead)
    operands = dict(above=Split(above, types.dims), drop=drop)
    operands |= _numbered("codes", [z.codes for z in saved], types.dims)
    operands |= _numbered("factors", [z.factors for z in saved], rows)
    operands |= _numbered("evening", [wanted.by_column, wanted.value], rows)
    by_row, sums = wanted.by_row * len(saved), wanted.sums * len(saved)
    by_column, value = (wanted.by_column is not None) * len(saved), int(wanted.value is not None)
    results = types.by_row([above] * by_row) + types.by_column([above] * (by_column + value))
    results += [Result(above.shape[-1:], jnp.float32, (types.lead,))] * sums
    params: Any = dict(by_row=wanted.by_row, sums=wanted.sums, rounds=types.rounds)
    found = iter(_HIDDEN_BACKWARD(options, operands, results, activation=activation, **params))
    casts = Casts(_take_rows(found, by_row), _take_each(found, by_column))
    return Gradients(casts, _take_each(found, value), list(found), None)
