"""A kernel: three implementations of one function behind a JAX primitive."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._core import annotations, partition
from jaxops._core.backend import Backend, UnsupportedError, candidates
from jaxops._core.plan import Dims, Options, Placement, Plan, Result, Shard, Split

Implementation = Callable[..., Sequence[jax.Array]]


class Kernel:
    """Gives a function backend choice, batching, partitioning and derivatives of any order.

    Each implementation is called as `f(shard, **operands, **params)` on one shard of one vmap
    item, and returns arrays of the types `shard.results`. It states a limit by raising
    UnsupportedError. `xla` is the definition: it takes every input, empty arrays included, and
    it is what gets differentiated where no `Op` supplies a faster rule.

    Across the dimension `exchanged`, the implementations run collectives of their own, over
    `shard.axes`. The compiler could not find those in `xla`, so that too is run shard by shard
    wherever Auto axes may split this dimension.
    """

    def __init__(
        self,
        name: str,
        *,
        xla: Implementation,
        pallas: Implementation,
        cuda: Implementation,
        exchanged: int | None = None,
    ) -> None:
        self._exchanged = exchanged
        self._implementations = {"xla": xla, "pallas": pallas, "cuda": cuda}
        self._primitive = primitive = Primitive(f"jaxops_{name}")
        primitive.multiple_results = True
        primitive.def_abstract_eval(
            lambda *avals, plan, devices: partition.result_types(plan, *avals)
        )
        primitive.def_impl(self._eager)
        ad.primitive_jvps[primitive] = self._jvp
        batching.primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, functools.partial(self._lower, "other"))
        for platform in ("cpu", "cuda", "tpu"):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)
        self._call = jax.jit(self._bind, static_argnums=(0, 1))

    def __call__(
        self,
        options: Options,
        operands: Mapping[str, Any],
        results: Sequence[Result],
        **params: Hashable,
    ) -> Sequence[jax.Array]:
        """Runs the kernel. An operand is a `Split`, a pytree of arrays, or None."""
        arrays = {k: v.array if isinstance(v, Split) else v for k, v in operands.items()}
        leaves, tree = jax.tree.flatten(arrays)
        marks = [
            tuple(operands[name].dims) if isinstance(operands[name], Split) else (None,) * x.ndim
            for name in sorted(arrays)
            for x in jax.tree.leaves(arrays[name])
        ]
        shapes = [x.shape for x in (*leaves, *results)]
        marks += [result.dims for result in results]
        rank = 1 + max((dim for dims in marks for dim in dims if dim is not None), default=0)
        marks = list(map(_without_broadcasts, marks, shapes))
        counts = (*options.counts, *[1] * rank)[:rank]
        index = jnp.zeros(rank, jnp.int32)
        if options.index is not None:
            index = jnp.concatenate([options.index, index])[:rank]
        plan = Plan(
            tree=tree,
            operands=((None,), *marks[: len(leaves)]),
            results=tuple(
                dataclasses.replace(result, dtype=jnp.dtype(result.dtype), dims=dims)
                for result, dims in zip(results, marks[len(leaves) :], strict=True)
            ),
            params=tuple(sorted(params.items())),
            counts=counts,
            backend=options.backend,
        )
        return self._call(plan, options.out_sharding, *partition.vary_together([index, *leaves]))

    def _bind(
        self, plan: Plan, wanted: Placement | None, *arrays: jax.Array
    ) -> Sequence[jax.Array]:
        plan, aligned = partition.align(plan, wanted, *arrays)
        return self._primitive.bind(*aligned, plan=plan, devices=partition.device_request())

    def _eager(self, *arrays: jax.Array, plan: Plan, devices: Any) -> Sequence[jax.Array]:
        with jax.disable_jit(False):
            return self._call(plan, None, *arrays)

    def _run(
        self, backend: Backend, platform: str | None, plan: Plan, *arrays: jax.Array
    ) -> Sequence[jax.Array]:
        rank = plan.batch_rank
        types = tuple(jax.ShapeDtypeStruct(r.shape[rank:], r.dtype) for r in plan.results)

        def item(index: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
            shard = Shard(types, plan.counts, index, platform, dict(plan.axes))
            operands = jax.tree.unflatten(plan.tree, leaves)
            return list(self._implementations[backend](shard, **operands, **dict(plan.params)))

        batch = plan.results[0].shape[:rank]
        if backend == "xla" or (backend == "pallas" and rank == 0):
            return _map_leading(item, batch, *arrays)
        # Handlers see exactly one vmap dimension, however many there are.
        full = (jnp.broadcast_to(x, batch + x.shape[rank:]) for x in arrays)
        results = jax.vmap(item)(*(x.reshape(-1, *x.shape[rank:]) for x in full))
        return [x.reshape(r.shape) for x, r in zip(results, plan.results, strict=True)]

    def _lower(
        self, platform: str, ctx: mlir.LoweringRuleContext, *values: Any, plan: Plan, devices: Any
    ) -> Any:
        def first_that_applies(*arrays: jax.Array) -> Sequence[jax.Array]:
            empty = any(0 in x.shape for x in arrays) or any(0 in r.shape for r in plan.results)
            for backend in candidates(plan.backend, platform):
                if backend == "xla" or empty:
                    break
                try:
                    run = functools.partial(self._run, backend, platform)
                    return partition.over_all_axes(run, plan, ctx, *arrays)
                except UnsupportedError as error:
                    if plan.backend is not None:
                        raise UnsupportedError(
                            f"backend={backend!r} cannot run {self._primitive.name}: {error} "
                            "With backend=None another backend takes over."
                        ) from None
            run = functools.partial(self._run, "xla", platform)
            if not empty and self._may_exchange(ctx, plan):
                with contextlib.suppress(UnsupportedError):
                    return partition.over_all_axes(run, plan, ctx, *arrays)
            # Over Auto axes, the compiler partitions the definition's plain ops.
            return partition.over_explicit_axes(run, plan, *arrays)

        return mlir.lower_fun(first_that_applies)(partition.lowering_context(ctx), *values)

    def _may_exchange(self, ctx: mlir.LoweringRuleContext, plan: Plan) -> bool:
        result = plan.results[0]
        if self._exchanged is None or self._exchanged not in result.dims:
            return False
        return annotations.splits_a_dimension(ctx, result.shape[result.dims.index(self._exchanged)])

    def _batch(
        self, arrays: Sequence[jax.Array], axes: Sequence[int | None], *, plan: Plan, devices: Any
    ) -> tuple[Sequence[jax.Array], list[int]]:
        pairs = list(zip(arrays, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        leading = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        plan = plan.batched(size, [axis is not None for axis in axes])
        return self._bind(plan, None, *leading), [0] * len(plan.results)

    def _jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[Any], *, plan: Plan, devices: Any
    ) -> tuple[Sequence[jax.Array], list[Any]]:
        moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

        @jax.checkpoint  # so that masks are regenerated instead of stored
        def definition(*changed: jax.Array) -> Sequence[jax.Array]:
            replaced = dict(zip(moving, changed, strict=True))
            arrays = (replaced.get(i, x) for i, x in enumerate(primals))
            return partition.as_auto(functools.partial(self._run, "xla", None), plan, *arrays)

        _, out = jax.jvp(definition, [primals[i] for i in moving], [tangents[i] for i in moving])
        return self._bind(plan, None, *primals), [
            ad.Zero(jax.typeof(t)) if t.dtype == jax.dtypes.float0 else t for t in out
        ]


def _map_leading(
    function: Implementation, batch: tuple[int, ...], *arrays: jax.Array
) -> Sequence[jax.Array]:
    """Maps over leading dimensions. What has size 1 there is shared, and computed on only once."""
    if not batch:
        return function(*arrays)
    axes = [None if len(x) == 1 else 0 for x in arrays]
    inner = functools.partial(_map_leading, function, batch[1:])
    return jax.vmap(inner, axes, axis_size=batch[0])(*(x[0] if len(x) == 1 else x for x in arrays))


def _without_broadcasts(dims: Dims, shape: tuple[int, ...]) -> Dims:
    return tuple(None if size == 1 else dim for dim, size in zip(dims, shape, strict=True))
