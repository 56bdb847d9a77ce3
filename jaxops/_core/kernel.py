"""A kernel: three implementations of one function behind a JAX primitive."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxops._core import annotations, auto_axes, interception, partition, slices
from jaxops._core.backend import Backend, UnsupportedError, candidates
from jaxops._core.decision import Decision
from jaxops._core.plan import (
    Dims,
    Options,
    PerItem,
    Placement,
    Plan,
    Result,
    Route,
    Shard,
    Split,
    is_symbolic,
    weight,
)

Implementation = Callable[..., Sequence[jax.Array]]


class Kernel:
    """Gives a function backend choice, batching, partitioning and derivatives of any order.

    Each implementation is called as `f(shard, **operands, **params)` on one shard of one vmap
    item, and returns arrays of the types `shard.results`. It states a limit by raising
    UnsupportedError. `xla` is the definition: it takes every input, empty arrays included, and
    it is what gets differentiated where no `Op` supplies a faster rule.

    Across the dimension `exchanged`, the implementations run collectives of their own, over
    `shard.axes`. The compiler could not find those in `xla`, so that too is run shard by shard
    wherever Auto axes may split this dimension. With `by_shard`, it always is.

    `coarser` maps a dimension to one whose elements it groups, as key heads do query heads. It is
    split by as many of that one's axes as it can be, and the implementations allow for the rest.

    Under vmap, the kernels get a copy of every operand for each item, except of those named in
    `shared`: weights, which their functions give to XLA's products when `shard.items` is above 1.

    With `optional`, the implementations also take a call for the first result alone, and get it if
    no other is used. So it is in the first run of a rematerialised forward pass. With `trims`, they
    take a call without any number of the last results.

    `multiplies` says that they may give an operand to XLA's products, which fail on some slices.

    `explain` shows the operand `main`, or without one the largest array.

    To `jax.checkpoint`'s policies, the results have the name `jaxops_<name>`.
    """

    def __init__(
        self,
        name: str,
        *,
        xla: Implementation,
        pallas: Implementation,
        cuda: Implementation,
        exchanged: int | None = None,
        coarser: Mapping[int, int] | None = None,
        by_shard: bool = False,
        shared: Sequence[str] = (),
        main: str = "x",
        optional: bool = False,
        trims: bool = False,
        multiplies: bool = False,
    ) -> None:
        self._name, self._exchanged, self._main = name, exchanged, main
        self._shared, self._by_shard, self._multiplies = shared, by_shard, multiplies
        self._coarser = tuple((coarser or {}).items())
        self._implementations = {"xla": xla, "pallas": pallas, "cuda": cuda}
        self._primitive = primitive = Primitive(f"jaxops_{name}")
        primitive.multiple_results = True
        primitive.def_abstract_eval(lambda *avals, plan: partition.result_types(plan, *avals))
        primitive.def_impl(self._eager)
        ad.primitive_jvps[primitive] = self._jvp
        batching.primitive_batchers[primitive] = self._batch
        if optional or trims:
            partial_eval.dce_rules[primitive] = functools.partial(_without_unused_results, trims)
        mlir.register_lowering(primitive, functools.partial(self._lower, "other"))
        for platform in ("cpu", "cuda", "tpu"):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform)
        self._call = jax.jit(self._named, static_argnums=(0, 1))
        self._call_alone = jax.jit(self._bind, static_argnums=(0, 1))  # A jit may not reenter.

    def __call__(
        self,
        options: Options,
        operands: Mapping[str, Any],
        results: Sequence[Result],
        **params: Hashable,
    ) -> Sequence[jax.Array]:
        """Runs the kernel. An operand is a `Split`, a pytree of arrays, or None."""
        if any(isinstance(operand, PerItem) for operand in operands.values()):
            return self._item_by_item(options, operands, results, params)
        arrays = {k: v.array if isinstance(v, Split) else v for k, v in operands.items()}
        if self._multiplies:
            arrays = jax.tree.map(slices.for_cublas, arrays)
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
            coarser=self._coarser,
            backend=options.backend,
            reason=options.reason,
            precision=options.precision,
            repeats=options.repeats,
        )
        arguments = partition.vary_together([index, *leaves])
        return interception.shielded(self._call)(plan, options.out_sharding, *arguments)

    def _item_by_item(
        self, options: Options, operands: Mapping[str, Any], results: Sequence[Result], params: Any
    ) -> Sequence[jax.Array]:
        """Gives the first dimension back to vmap, since its items have streams of their own."""

        def inner(dims: Any) -> Dims:
            return tuple(dim and dim - 1 for dim in dims if dim != 0)

        def item(mapped: dict[str, Any]) -> Sequence[jax.Array]:
            own = dict(operands)
            for name, x in operands.items():
                if isinstance(x, Split):
                    own[name] = Split(mapped.get(name, x.array), inner(x.dims))
                elif isinstance(x, PerItem):
                    own[name] = PerItem(mapped[name], x.rank - 1) if x.rank > 1 else mapped[name]
            shapes = [(r, r.shape[0 in r.dims :]) for r in results]
            types = [dataclasses.replace(r, shape=s, dims=inner(r.dims)) for r, s in shapes]
            return self(local, own, types, **params)

        index = None if options.index is None else options.index[1:]
        local = dataclasses.replace(
            options, counts=options.counts[1:], index=index, repeats=options.repeats - 1
        )
        mapped = {n: x.array for n, x in operands.items() if isinstance(x, Split) and 0 in x.dims}
        mapped |= {n: x.value for n, x in operands.items() if isinstance(x, PerItem)}
        pairs = zip(jax.vmap(item)(mapped), results, strict=True)
        return [x if 0 in result.dims else x.sum(0) for x, result in pairs]

    def _named(
        self, plan: Plan, wanted: Placement | None, *arrays: jax.Array
    ) -> Sequence[jax.Array]:
        return [checkpoint_name(x, self._primitive.name) for x in self._bind(plan, wanted, *arrays)]

    def _bind(
        self, plan: Plan, wanted: Placement | None, *arrays: jax.Array
    ) -> Sequence[jax.Array]:
        plan, aligned = partition.align(plan, wanted, *arrays)
        return self._primitive.bind(*aligned, plan=plan)

    def _eager(self, *arrays: jax.Array, plan: Plan) -> Sequence[jax.Array]:
        # When a jit returns a value that these flags forbid, JAX runs it again eagerly: here.
        forbidden = [kind for kind in ("nan", "inf") if getattr(jax.config, f"jax_debug_{kind}s")]
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            results = self._call_alone(plan, None, *arrays)
            for kind in forbidden:
                if any(getattr(jnp, f"is{kind}")(x).any() for x in results):
                    message = f"invalid value ({kind}) encountered in {self._primitive.name}"
                    raise FloatingPointError(message)
        return results

    def _run(
        self,
        backend: Backend,
        platform: str | None,
        take: Callable[[Route], None],
        plan: Plan,
        *arrays: jax.Array,
    ) -> Sequence[jax.Array]:
        rank = plan.batch_rank
        types = tuple(jax.ShapeDtypeStruct(r.shape[rank:], r.dtype) for r in plan.results)
        batch = plan.results[0].shape[:rank]
        items = math.prod(batch)

        def item(index: jax.Array, *leaves: jax.Array) -> list[jax.Array]:
            axes = dict(plan.axes)
            shard = Shard(types, plan.counts, index, platform, axes, take, items, plan.repeats)
            operands = jax.tree.unflatten(plan.tree, leaves)
            with jax.default_matmul_precision(plan.precision):
                return list(self._implementations[backend](shard, **operands, **dict(plan.params)))

        if backend == "xla" or (backend == "pallas" and rank == 0):
            return _map_leading(item, batch, *arrays)
        # Handlers see exactly one vmap dimension, however many there are.
        numbers = jax.tree.unflatten(plan.tree, range(1, len(arrays)))
        shared = [numbers[name] for name in self._shared]
        axes = [
            None if i in shared and math.prod(x.shape[:rank]) < 2 <= items else 0
            for i, x in enumerate(arrays)
        ]
        flat = (
            x.reshape(x.shape[rank:])
            if axis is None
            else jnp.broadcast_to(x, batch + x.shape[rank:]).reshape(-1, *x.shape[rank:])
            for x, axis in zip(arrays, axes, strict=True)
        )
        results = jax.vmap(item, axes)(*flat)
        return [x.reshape(r.shape) for x, r in zip(results, plan.results, strict=True)]

    def _lower(self, platform: str, ctx: mlir.LoweringRuleContext, *values: Any, plan: Plan) -> Any:
        avals: list[Any] = [*ctx.avals_in, *ctx.avals_out]
        shapes = [aval.shape for aval in avals]
        main = jax.tree.unflatten(plan.tree, ctx.avals_in[1:]).get(self._main)
        shown = max(avals, key=lambda aval: weight(aval.shape)) if main is None else main
        decision = Decision(self._name, plan, platform, shown)

        def first_that_applies(*arrays: jax.Array) -> Sequence[jax.Array]:
            empty = any(0 in shape for shape in shapes)
            for backend in candidates(plan.backend, platform):
                if backend == "xla" or empty:
                    break
                try:
                    if is_symbolic(*shapes):
                        raise UnsupportedError("kernels take no symbolic size. Fix the shapes.")
                    run = functools.partial(self._run, backend, platform, decision.take)
                    results = auto_axes.over_all_axes(run, plan, ctx, *arrays)
                except UnsupportedError as error:
                    if plan.backend is not None:
                        raise UnsupportedError(
                            f"backend={backend!r} cannot run {self._primitive.name}: {error} "
                            "With backend=None another backend takes over."
                        ) from None
                    decision.pass_over(error)
                else:
                    decision.settle(backend)
                    return results
            decision.settle("xla", "there is nothing to compute." if empty else None)
            run = functools.partial(self._run, "xla", platform, decision.take)
            by_shard = self._by_shard and not is_symbolic(*shapes)
            if not empty and (by_shard or self._may_exchange(ctx, plan)):
                with contextlib.suppress(UnsupportedError):
                    return auto_axes.over_all_axes(run, plan, ctx, *arrays)
            if is_symbolic(*shapes):  # XLA cannot fix such sizes inside a shard_map.
                return partition.as_auto(run, plan, *arrays)
            # Over Auto axes, the compiler partitions the definition's plain ops.
            return partition.over_explicit_axes(run, plan, *arrays)

        return mlir.lower_fun(first_that_applies)(partition.lowering_context(ctx), *values)

    def _may_exchange(self, ctx: mlir.LoweringRuleContext, plan: Plan) -> bool:
        result = plan.results[0]
        if self._exchanged is None or self._exchanged not in result.dims:
            return False
        return annotations.splits_a_dimension(ctx, result.shape[result.dims.index(self._exchanged)])

    def _batch(
        self, arrays: Sequence[jax.Array], axes: Sequence[int | None], *, plan: Plan
    ) -> tuple[Sequence[jax.Array], list[int]]:
        pairs = list(zip(arrays, axes, strict=True))
        size = next(x.shape[axis] for x, axis in pairs if axis is not None)
        leading = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
        plan = plan.batched(size, [axis is not None for axis in axes])
        return self._bind(plan, None, *leading), [0] * len(plan.results)

    def _jvp(
        self, primals: Sequence[jax.Array], tangents: Sequence[Any], *, plan: Plan
    ) -> tuple[Sequence[jax.Array], list[Any]]:
        @jax.checkpoint  # so that masks are regenerated instead of stored
        def definition(*arrays: jax.Array) -> Sequence[jax.Array]:
            run = functools.partial(self._run, "xla", None, Shard.take)
            return partition.as_auto(run, plan, *arrays)

        return self._bind(plan, None, *primals), jvp_through(definition, primals, tangents)[1]


def _without_unused_results(trims: bool, used: list[bool], *more: Any) -> tuple[list[bool], Any]:
    eqn = more[-1]  # From JAX 0.12 on, the live inputs come before it.
    count = max((i + 1 for i, is_used in enumerate(used) if is_used), default=0)
    if count == 1 or (count and trims):
        plan = dataclasses.replace(eqn.params["plan"], results=eqn.params["plan"].results[:count])
        eqn = eqn.replace(outvars=eqn.outvars[:count], params=dict(plan=plan))
    return [any(used)] * len(eqn.invars), eqn if any(used) else None


def jvp_through(
    function: Implementation, primals: Sequence[jax.Array], tangents: Sequence[Any]
) -> tuple[Sequence[jax.Array], list[Any]]:
    """`jax.jvp` as a primitive's rule needs it: tangents may be symbolic zeros, in and out."""
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def of_moving(*changed: jax.Array) -> Sequence[jax.Array]:
        replaced = dict(zip(moving, changed, strict=True))
        return function(*(replaced.get(i, x) for i, x in enumerate(primals)))

    out, pushed = jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])
    return out, [ad.Zero(jax.typeof(t)) if t.dtype == jax.dtypes.float0 else t for t in pushed]


def _map_leading(
    function: Implementation, batch: tuple[int, ...], *arrays: jax.Array
) -> Sequence[jax.Array]:
    """Maps over leading dimensions. What has size 1 there is shared, and computed on only once."""
    if not batch:
        return function(*arrays)
    axes = [None if x.shape[0] == 1 else 0 for x in arrays]
    inner = functools.partial(_map_leading, function, batch[1:])
    items = (x[0] if axis is None else x for x, axis in zip(arrays, axes, strict=True))
    return jax.vmap(inner, axes, axis_size=batch[0])(*items)


def _without_broadcasts(dims: Dims, shape: tuple[int, ...]) -> Dims:
    return tuple(None if size == 1 else dim for dim, size in zip(dims, shape, strict=True))
