"""Flash attention as Pallas kernels, for a TPU and the interpreter.

Every kernel visits the same tiles of scores. They differ in the order of the grid: the axes that a
result is summed over come last, so that its block stays in place while they pass.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxops._core import pallas
from jaxops._core.backend import UnsupportedError
from jaxops._core.dropout import Rule
from jaxops._core.plan import Shard
from jaxops._core.stream import Stream
from jaxops._ops.attention import tiling
from jaxops._ops.attention.tiling import Limits, Softmax, Window
from jaxops._ops.attention_dropout.mask import HeadMask
from jaxops._ops.attention_dropout.pallas import scalar_spec

_TILE, _LANES = 256, 128

# The grid's axes are b (batch), n (key head), g (query head in its group), q and k (tiles).
# A layout names the axis along each dimension. h is the query head, and _ a whole dimension.
_BY_QUERY, _BY_KEY, _BY_SCORE = "bhq_", "bnk_", "bhqk"
_LAYOUTS = {
    **dict.fromkeys(["query", "out", "lse", "dout", "delta"], _BY_QUERY),
    **dict.fromkeys(["key", "value"], _BY_KEY),
    **dict.fromkeys(["bias", "mask", "query_segments", "key_segments"], _BY_SCORE),
}


class _Problem:
    """The operands, padded to whole tiles and with heads before positions."""

    def __init__(
        self,
        shard: Shard,
        *,
        query_lengths: jax.Array | None,
        key_lengths: jax.Array | None,
        stream: Stream | None,
        rate: jax.Array | None,
        scale: float,
        window: Window,
        broadcast_dropout: bool,
        precision: Any,
        kernels: str | None,
        **arrays: Any,
    ) -> None:
        query, key = arrays["query"], arrays["key"]
        if shard.platform == "cuda":
            raise UnsupportedError("the kernel carries sums along its grid, which GPUs cannot.")
        pallas.check_dtypes(shard, query)
        batch, queries, heads, _ = query.shape
        _, keys, key_heads, _ = key.shape
        self.shard, self.scale, self.window = shard, scale, window
        self.broadcast_dropout = broadcast_dropout
        # Kernels have two precisions.
        exact = query.dtype == jnp.float32 and precision is not None
        self.precision = lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT
        self.rows, self.columns = (tiling.tile_size(n, _TILE, _LANES) for n in (queries, keys))
        self.grid = dict(b=batch, n=key_heads, g=heads // key_heads)
        self.grid |= dict(q=pl.cdiv(queries, self.rows), k=pl.cdiv(keys, self.columns))
        self.arrays = {name: self._laid_out(name, x) for name, x in arrays.items() if x is not None}

        lengths = tiling.lengths(query_lengths, query), tiling.lengths(key_lengths, key)
        self.scalars = dict(lengths=jnp.stack(lengths))
        if stream is not None and rate is not None:
            rule = Rule.of(rate)
            origin = jnp.array([shard.origin(0, batch), shard.origin(2, heads)], jnp.uint32)
            self.scalars["words"] = jnp.hstack([*stream, origin, rule.threshold])[None]
            self.scalars["dropout_scale"] = rule.scale[None, None]

    def _laid_out(self, name: str, x: jax.Array) -> jax.Array:
        if _LAYOUTS[name] != _BY_SCORE:
            tile = self.rows if _LAYOUTS[name] == _BY_QUERY else self.columns
            return tiling.pad(x.swapaxes(1, 2), {2: tile})
        if name.endswith("segments"):
            x = x[:, None, :, None] if name == "query_segments" else x[:, None, None, :]
        elif name == "mask":
            x = x.astype(jnp.int8)
        elif x.dtype != jnp.bfloat16:
            x = x.astype(jnp.float32)
        return tiling.pad_scores(x, self.rows, self.columns)

    def _nearest_needed(self, at: dict[str, Any], innermost: str) -> dict[str, Any]:
        """Maps tiles outside the window to its edge. A block that repeats is not fetched again."""
        before, after = self.window if innermost == "k" else self.window[::-1]
        sizes = dict(q=self.rows, k=self.columns)
        outer = "q" if innermost == "k" else "k"
        index, first, step = at[innermost], at[outer] * sizes[outer], jnp.int32(sizes[innermost])
        if before is not None:
            index = jnp.maximum(index, lax.div(first - before, step))
        if after is not None:
            index = jnp.minimum(index, lax.div(first + sizes[outer] - 1 + after, step))
        return at | {innermost: jnp.minimum(index, self.grid[innermost] - 1)}

    def launch(
        self,
        kernel: Callable[..., None],
        summed: str,
        results: Mapping[str, Any],
        scratch: Sequence[tuple[int, int]] = (),
    ) -> Sequence[jax.Array]:
        """Calls `kernel(tile, *result refs, *scratch refs)` on every tile.

        Each result is named after an array with its layout, and lacks the grid axes in `summed`.
        """
        order = sorted(self.grid, key=lambda axis: axis in summed)
        sizes = dict(q=self.rows, k=self.columns)

        def position(*indices: Any) -> dict[str, Any]:
            at = dict(zip(order, indices, strict=True))
            return at | dict(h=at["n"] * self.grid["g"] + at["g"])

        def spec(name: str, x: Any, is_input: bool = True) -> pl.BlockSpec:
            axes = ["_" if n == 1 else a for a, n in zip(_LAYOUTS[name], x.shape, strict=True)]

            def index(*indices: Any) -> list[Any]:
                at = position(*indices)
                if is_input and order[-1] in sizes:
                    at = self._nearest_needed(at, order[-1])
                return [at.get(axis, jnp.int32(0)) for axis in axes]

            block = [sizes.get(axis, n) for axis, n in zip(axes[2:], x.shape[2:], strict=True)]
            return pl.BlockSpec((None, None, *block), lambda *indices: tuple(index(*indices)))

        def body(*refs: Any) -> None:
            inputs = dict(zip([*self.scalars, *self.arrays], refs, strict=False))
            at = position(*map(pl.program_id, range(len(order))))
            kernel(_Tile(self, inputs, at, summed), *refs[len(inputs) :])

        semantics: Any = tuple("arbitrary" if axis in summed else "parallel" for axis in order)
        return pallas.call(
            self.shard,
            body,
            list(results.values()),
            grid=tuple(self.grid[axis] for axis in order),
            in_specs=[
                *map(scalar_spec, self.scalars.values()),
                *(spec(name, x) for name, x in self.arrays.items()),
            ],
            out_specs=[spec(name, x, is_input=False) for name, x in results.items()],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch],
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
        )(*self.scalars.values(), *self.arrays.values())


class _Tile:
    """One step of a kernel."""

    def __init__(
        self, problem: _Problem, refs: dict[str, Any], at: dict[str, Any], summed: str
    ) -> None:
        self.problem, self.refs, self.at = problem, refs, at
        self.q, self.k = at["q"] * problem.rows, at["k"] * problem.columns
        self.limits = Limits(problem.window, *(refs["lengths"][side, at["b"]] for side in (0, 1)))
        self.needed = self.limits.reach(
            (self.q, self.q + problem.rows - 1), (self.k, self.k + problem.columns - 1)
        )
        steps = sum(at[axis] for axis in summed)
        self.first = steps == 0
        self.last = steps == sum(problem.grid[axis] - 1 for axis in summed)

    def __getitem__(self, name: str) -> jax.Array:
        return self.refs[name][...]

    def dot(self, x: jax.Array, y: jax.Array, contracted: tuple[int, int]) -> jax.Array:
        dims = (contracted[:1], contracted[1:]), ((), ())
        return lax.dot_general(x.astype(y.dtype), y, dims, self.problem.precision, jnp.float32)

    def scores(self) -> jax.Array:
        scores = self.dot(self["query"], self["key"], (1, 1)) * self.problem.scale
        if "bias" in self.refs:
            scores += self["bias"].astype(jnp.float32)
        row, column = (lax.broadcasted_iota(jnp.int32, scores.shape, dim) for dim in (0, 1))
        visible = self.limits.visible(self.q + row, self.k + column)
        if "mask" in self.refs:
            visible &= jnp.broadcast_to(self["mask"].astype(jnp.int32), scores.shape) != 0
        if "query_segments" in self.refs:
            visible &= self["query_segments"] == self["key_segments"]
        return jnp.where(visible, scores, -jnp.inf)

    def drop(self, *tiles: jax.Array) -> list[jax.Array]:
        if "words" not in self.refs:
            return list(tiles)
        words = [self.refs["words"][0, i] for i in range(7)]
        stream, origin, threshold = Stream(words[:2], words[2:4]), words[4:6], words[6]
        batch, head, q, k = (
            x.astype(jnp.uint32) for x in (self.at["b"], self.at["h"], self.q, self.k)
        )
        place = origin[0] + batch, origin[1] + head
        if self.problem.broadcast_dropout:
            place = jnp.uint32(0), jnp.uint32(0)
        shape = self.problem.rows, self.problem.columns
        keep = HeadMask.of(stream, threshold, *place).tile(shape, q, k, aligned=True)
        rule = Rule(threshold, self.refs["dropout_scale"][0, 0])
        return [rule.apply(keep, tile) for tile in tiles]

    def gradients(self) -> tuple[jax.Array, jax.Array]:
        """The probabilities after dropout, and the gradient of the scores."""
        probs = tiling.shifted_exp(self.scores(), self["lse"])
        dropped, dprobs = self.drop(probs, self.dot(self["dout"], self["value"], (1, 1)))
        return dropped, probs * (dprobs - self["delta"])


def _attend(tile: _Tile, out: Any, lse: Any, *state_refs: Any) -> None:
    def state() -> Softmax:
        return Softmax(*(ref[...] for ref in state_refs))

    @pl.when(tile.first)
    def _() -> None:
        for ref, value in zip(state_refs, (-jnp.inf, 0, 0), strict=True):
            ref[...] = jnp.full(ref.shape, value, ref.dtype)

    @pl.when(tile.needed)
    def _() -> None:
        (maximum, total, weighted), weights = state().rescaled(tile.scores())
        weighted += tile.dot(tile.drop(weights)[0], tile["value"], (1, 0))
        for ref, value in zip(state_refs, (maximum, total, weighted), strict=True):
            ref[...] = value

    @pl.when(tile.last)
    def _() -> None:
        result, lse[...] = state().finish()
        out[...] = result.astype(out.dtype)


def forward(shard: Shard, **operands: Any) -> list[jax.Array]:
    problem = _Problem(shard, **operands)
    query = problem.arrays["query"]
    results = dict(out=query, lse=jax.ShapeDtypeStruct((*query.shape[:3], 1), jnp.float32))
    scratch = [(problem.rows, width) for width in (1, 1, query.shape[3])]
    out, lse = problem.launch(_attend, "k", results, scratch)
    queries = shard.results[0].shape[1]
    return [out[:, :, :queries].swapaxes(1, 2), lse[:, :, :queries, 0]]


def _sum(terms: Callable[[_Tile], list[jax.Array]], tile: _Tile, *totals: Any) -> None:
    @pl.when(tile.first)
    def _() -> None:
        for total in totals:
            total[...] = jnp.zeros(total.shape, total.dtype)

    @pl.when(tile.needed)
    def _() -> None:
        for total, term in zip(totals, terms(tile), strict=True):
            total[...] += term


def _query_terms(tile: _Tile) -> list[jax.Array]:
    return [tile.dot(tile.gradients()[1], tile["key"], (1, 0)) * tile.problem.scale]


def _key_and_value_terms(tile: _Tile) -> list[jax.Array]:
    dropped, dscores = tile.gradients()
    dkey = tile.dot(dscores.T, tile["query"], (1, 0)) * tile.problem.scale
    return [dkey, tile.dot(dropped.T, tile["dout"], (1, 0))]


def _bias_terms(tile: _Tile) -> list[jax.Array]:
    _, dscores = tile.gradients()
    for dim, size in enumerate(tile.refs["bias"].shape):
        dscores = dscores.sum(dim, keepdims=True) if size == 1 else dscores
    return [dscores]


def backward(
    shard: Shard,
    *,
    out: jax.Array,
    lse: jax.Array,
    dout: jax.Array,
    reproducible: bool,
    **operands: Any,
) -> list[jax.Array]:
    delta = (out.astype(jnp.float32) * dout.astype(jnp.float32)).sum(-1, keepdims=True)
    problem = _Problem(shard, lse=lse.swapaxes(1, 2)[..., None], dout=dout, delta=delta, **operands)

    def gradients(terms: Any, summed: str, *names: str) -> Sequence[jax.Array]:
        types = {x: jax.ShapeDtypeStruct(problem.arrays[x].shape, jnp.float32) for x in names}
        return problem.launch(functools.partial(_sum, terms), summed, types)

    totals = [
        *gradients(_query_terms, "k", "query"),
        *gradients(_key_and_value_terms, "gq", "key", "value"),
    ]
    totals = [x.swapaxes(1, 2) for x in totals]
    for dbias in shard.results[3:]:
        axes = zip(("b", "ng", "q", "k"), dbias.shape, strict=True)
        totals += gradients(_bias_terms, "".join(axis for axis, n in axes if n == 1), "bias")
    return tiling.cropped(totals, shard.results)
