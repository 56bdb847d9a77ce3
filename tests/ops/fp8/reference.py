"""The recipe of docs/fp8.md, in float64 NumPy."""

import ml_dtypes
import numpy as np

from tests.helpers import f64

# Hopper's tensor cores keep about 14 bits of a sum. A code's own rounding is 64 times this.
SUM = 2.0**-10


def through(dtype, x):
    return f64(np.asarray(x).astype(dtype))


def factors(x, axis, backward=False):
    largest = np.maximum(np.abs(x).max(axis, keepdims=True, initial=0), 2.0**-116)
    factor = through(ml_dtypes.bfloat16, 448 / through(ml_dtypes.bfloat16, largest))
    return 2.0 ** np.floor(np.log2(factor)) if backward else factor


def rounded(x, axis, backward=False):
    factor = factors(x, axis, backward)
    return through(ml_dtypes.float8_e4m3fn, through(np.float32, x * factor)) / factor


def product(x, w):
    return rounded(f64(x), -1) @ rounded(f64(w), 0)


def input_gradient(ws, dys):
    """The products of one input share the factors of their cotangents, and of their weights."""
    dy, w = (np.concatenate(list(map(f64, each)), -1) for each in (dys, ws))
    return rounded(dy, -1, True) @ rounded(w, 1, True).T


def weights_gradient(x, dy, rows=None):
    x, dy = (f64(a).reshape(-1, a.shape[-1]) for a in (x, dy))
    rows = factors(x, 1, True) if rows is None else rows
    return rounded(x * rows, 0, True).T @ rounded(dy / rows, 0, True)


def gradients(x, w, dy):
    return input_gradient([w], [dy]), weights_gradient(x, dy)


def relu_layer(a, dy, kept, dtype, weights=1.0):
    """An MLP of the matrices in `a`, gated or not: its value, and its gradients by name.

    `kept` is the dropout's factor of each hidden unit. `weights` are an expert's, of its rows.
    """
    names = [name for name in ("up", "gate") if name in a]
    inputs = [through(dtype, product(a["x"], a[n])) + a.get(f"{n}_bias", 0) for n in names]

    def hidden(z, g=None):
        return kept * (np.maximum(z, 0) if g is None else z * np.maximum(g, 0))

    h = hidden(*inputs)
    y, rows = product(h, a["down"]), factors(h, 1, True)
    z, *g = inputs = [rounded(z, -1, True) for z in inputs]
    above = through(dtype, input_gradient([a["down"]], [dy]))
    slopes = [np.maximum(g[0], 0), z * (g[0] > 0)] if g else [z > 0]
    below = [above * weights * kept * slope for slope in slopes]
    found = dict(
        x=input_gradient([a[name] for name in names], below),
        down=weights_gradient(hidden(*inputs) * weights, dy, rows),
        weights=(hidden(*inputs) * above).sum(1),
    )
    for name, dz in zip(names, below, strict=True):
        found |= {name: weights_gradient(a["x"], dz), f"{name}_bias": dz.sum(0)}
    return y, found


def passes(x, w, dy):
    return product(x, w), gradients(x, w, dy)


def unrounded(x, w, dy):
    x, w, dy = map(f64, (x, w, dy))
    return x @ w, (dy @ w.T, x.T @ dy)


def whole(seed, shape):
    """Integers with a 7 in each row and column, which the forward product does not round."""
    a = np.random.default_rng(seed).integers(-4, 5, (np.prod(shape[:-1]), shape[-1]))
    places = np.arange(max(a.shape))
    a[places % a.shape[0], places % a.shape[1]] = 7
    return a.reshape(shape).astype(np.float32)
