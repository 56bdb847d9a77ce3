"""Every op, with a way to shard it. An entry here is compiled for H100s in CI, and run on GPUs.

Specs name three axes. "data" splits the batch, and "model" the heads or the hidden units. "fsdp"
splits a parameter among the devices of "data". In `shard_map` and `pmap`, only "data" splits.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import jaxops
from jaxops import sparsify
from jaxops.optax import adamw, apply_updates, sparse_all_reduce
from tests.helpers import normal


@dataclasses.dataclass
class Case:
    """One call of an op.

    Attributes:
      call: takes the `shard_spec` of the first operand, or None under `jit`, and the operands.
      plain: the same in plain JAX, without the random bits. It sets the limit on collectives.
        None stands for an expression that needs none.
      operands: pairs of an array and its spec.
      kernels: the handlers that both passes reach.
      out: the spec of the results, or a prefix of their tree. By default, the first operand's.
      gradients: the numbers of the operands to differentiate by. By default, all the floats.
      exact: whether the results are the single device's in every bit.
      floor: that of `assert_close`.
      exchange: a kind of collective that is the op's own method. Each moves a shard at most.
      packed: or so many shards' elements, where several arrays travel as one.
    """

    call: Callable
    plain: Callable | None
    operands: list
    kernels: str
    out: P | None = None
    gradients: tuple | None = None
    exact: bool = False
    floor: float = 0.0
    exchange: str = ""
    packed: int = 1


def activations(seed, *shape, spec):
    return normal(seed, shape, jnp.bfloat16), spec


def weights(seed, *shape, spec):
    return normal(seed, shape) / np.float32(shape[0] ** 0.5 if shape[1:] else 1), spec


KEY, RATE = np.uint32([3, 7]), 0.25
DROPOUT = dict(dropout_key=KEY, dropout_rate=RATE)
BATCH, LENGTH, WIDTH, HIDDEN, CLASSES = 8, 256, 128, 256, 1024
ROWS, UNITS, HEADS = P("data"), P("data", None, "model"), P("data", None, "model", None)
TOKENS = P("data", "model")

X, RESIDUAL = (activations(seed, BATCH, LENGTH, WIDTH, spec=ROWS) for seed in (0, 1))
BY_TOKENS = X[0], TOKENS
Z, OTHER = (activations(seed, BATCH, LENGTH, HIDDEN, spec=UNITS) for seed in (2, 3))
PROBABILITIES = (np.abs(normal(4, Z[0].shape)) / 8 + 0.01).astype(jnp.bfloat16)
VECTOR, BIAS = weights(5, WIDTH, spec=P()), weights(6, HIDDEN, spec=P("model"))
UP, GATE = (weights(seed, WIDTH, HIDDEN, spec=P("fsdp", "model")) for seed in (7, 8))
DOWN = weights(9, HIDDEN, WIDTH, spec=P("model", "fsdp"))
TO_CLASSES = weights(20, WIDTH, CLASSES, spec=P("fsdp", "model"))
LABELS = np.random.default_rng(10).integers(HIDDEN, size=(BATCH, LENGTH), dtype=np.int32)
QUERY = activations(11, BATCH, LENGTH, 4, 64, spec=HEADS)
KEYS, VALUES = (activations(seed, BATCH, LENGTH, 2, 64, spec=HEADS) for seed in (12, 13))
SEQUENCE = [activations(seed, 1, 1024, 2, 64, spec=P(None, "data", "model")) for seed in range(3)]
SCORES = activations(14, BATCH, 2, 64, 128, spec=P("data", "model"))
TABLES = [(f(normal(15, (LENGTH, 32))), P()) for f in (np.cos, np.sin)]
GRADIENTS = normal(16, (4, 64, 256)), P("data")


def placed(x):
    """A mask has no operand, so on Explicit axes it is told its sharding."""
    sharding = jax.typeof(x).sharding
    return dict(out_sharding=sharding) if sharding.mesh.explicit_axes else {}


def with_kernel(op, x, *more):
    """For the ops that the default backend leaves to XLA."""
    return jax.lax.platform_dependent(
        x, cuda=lambda x: op(x, *more, backend="cuda"), default=lambda x: op(x, *more)
    )


def rms(x, scale):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True)) * scale


def losses(logits, labels):
    return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, logits.shape[-1]))


def divergences(p, q):
    return optax.kl_divergence(jax.nn.log_softmax(q), jax.nn.softmax(p))


def in_halves(split, query, key, value):
    halves = zip(jnp.split(key, 2, 1), jnp.split(value, 2, 1), strict=True)
    parts = [jaxops.dot_product_attention(query, *half, return_logsumexp=True) for half in halves]
    return jaxops.merge_attention(*zip(*parts, strict=True))[0]


def selections(split, x):
    def select(row):
        found = sparsify.top_k(row, 50), sparsify.threshold(row, 3, 50), sparsify.nonzero(row, 50)
        return [sparsify.to_dense(each, row.shape) for each in found]

    return [*jax.vmap(select)(x), with_kernel(sparsify.zero_below, x, 1.0)]


def over_rows(function):
    """Calls `function` on each row of four, as the members of the axis "data"."""

    def call(split, rows):
        if split is None:
            return jax.vmap(function, axis_name="data")(rows)
        return jax.tree.map(lambda x: x[None], function(rows[0]))

    return call


def sparse_mean(gradient):
    transformation = sparse_all_reduce("data", fraction=0.01)
    return transformation.update(gradient, transformation.init(gradient))


def sparse_sum(x):
    return sparsify.all_reduce(sparsify.top_k(x, 100), x.shape, "data")


def optimizer_step(split, param, gradient):
    """Powers of two keep float32 exact, so that no compiler's order can tip a rounding."""
    tx = adamw(2**-9, 0.5, 0.75, 0, weight_decay=0, key=KEY, moments="8bit", shard_spec=split)
    stepped, (state, *_) = tx.step(jnp.sign(gradient), tx.init(param), param)
    return [apply_updates(KEY, stepped, gradient, shard_spec=split), state.mu, state.scales]


def swiglu(split, x, up, gate, down, **options):
    options |= dict(DROPOUT, gate=gate, activation="silu", shard_spec=split)
    return jaxops.mlp(x, up, down, **options)


def mixture(split, x, logits, up, down, **options):
    experts, weights = jaxops.route(logits, 2)
    y = jaxops.moe(x, experts, weights, up, down, **DROPOUT, shard_spec=split, **options)
    return [y, jax.vmap(lambda *xs: jaxops.load_balancing_loss(*xs))(logits, experts)]


def every_expert(x, logits, up, down):
    each = jax.nn.gelu(jnp.einsum("bti,eih->bteh", x, up)) * jax.nn.softmax(logits)[..., None]
    return [jnp.einsum("bteh,eho->bto", each, down), logits.mean((1, 2))]


def grouped(ragged_dot, x, kernels):
    """Each sequence has the same groups, so that a shard of the batch is a problem of its own."""
    kernels, sizes = jnp.tile(kernels, (len(x), 1, 1)), np.int32([200, LENGTH - 200] * len(x))
    return ragged_dot(x.reshape(-1, WIDTH), kernels, sizes).reshape(len(x), LENGTH, -1)


NORM = "dropout_add_norm dropout_add_norm_backward"
ATTENTION = "attention attention_backward"
HIDDEN_LAYER = "hidden_layer hidden_layer_backward product outer_product"
HEAD = "head_exponentials"

CASES = {
    "dropout": Case(
        lambda split, x: jaxops.dropout(KEY, x, RATE, shard_spec=split),
        None,
        [Z],
        "dropout",
        exact=True,
    ),
    "bias_dropout_add": Case(
        lambda split, *xs: jaxops.bias_dropout_add(KEY, *xs, RATE, shard_spec=split),
        lambda x, bias, residual: x + bias + residual,
        [Z, BIAS, OTHER],
        "dropout dropout_backward",
        exact=True,
    ),
    "masks": Case(
        lambda split, x, p: [
            mask := jaxops.dropout_mask(KEY, x.shape, RATE, shard_spec=split, **placed(x)),
            jaxops.apply_dropout_mask(x, mask, RATE),
            jaxops.bernoulli(KEY, p, shard_spec=split),
        ],
        None,
        [Z, (PROBABILITIES, UNITS)],
        "dropout_mask apply_dropout_mask bernoulli",
        gradients=(),
        exact=True,
    ),
    "attention_dropout": Case(
        lambda split, x: [
            jaxops.attention_dropout(KEY, x, RATE, shard_spec=split),
            x * jaxops.attention_dropout_mask(KEY, x.shape, RATE, shard_spec=split, **placed(x)),
        ],
        None,
        [SCORES],
        "attention_dropout",
        exact=True,
    ),
    "activations": Case(
        lambda split, x, bias: [
            jaxops.bias_activation(x, bias, "silu"),
            jaxops.bias_activation_dropout(KEY, x, bias, RATE, shard_spec=split),
        ],
        lambda x, bias: [jax.nn.silu(x + bias), jax.nn.gelu(x + bias)],
        [Z, BIAS],
        "bias_activation bias_activation_backward",
        exact=True,
    ),
    "gated_activation": Case(
        lambda split, gate, up: jaxops.gated_activation(gate, up, **DROPOUT, shard_spec=split),
        None,
        [Z, OTHER],
        "gated_activation gated_activation_backward",
        exact=True,
    ),
    "norms": Case(
        lambda split, x, scale, shift: [
            jaxops.layer_norm(x, scale, shift),
            jaxops.rms_norm(x, scale),
        ],
        lambda x, scale, shift: [jax.nn.standardize(x) * scale + shift, rms(x, scale)],
        [BY_TOKENS, VECTOR, VECTOR],
        NORM,
    ),
    "dropout_add_layer_norm": Case(
        lambda split, *xs: jaxops.dropout_add_layer_norm(KEY, *xs, RATE, shard_spec=split),
        lambda x, bias, residual, scale, shift: (
            jax.nn.standardize(total := x + bias + residual) * scale + shift,
            total,
        ),
        [BY_TOKENS, VECTOR, (RESIDUAL[0], TOKENS), VECTOR, VECTOR],
        NORM,
    ),
    "dropout_add_rms_norm_fsdp": Case(
        lambda split, x, residual, scale: jaxops.dropout_add_rms_norm(
            KEY, x, None, residual, scale, RATE, shard_spec=split
        ),
        lambda x, residual, scale: (rms(x + residual, scale), x + residual),
        [X, RESIDUAL, (VECTOR[0], P("fsdp"))],
        NORM,
    ),
    "rotary": Case(
        lambda split, x, scale, cos, sin: jaxops.rotary(x, cos, sin, norm_scale=scale),
        lambda x, scale, cos, sin: rms(x, scale),
        [QUERY, weights(17, 64, spec=P()), *TABLES],
        "rotary rotary_backward",
        gradients=(0, 1),
    ),
    "attention": Case(
        lambda split, *xs: jaxops.dot_product_attention(
            *xs, is_causal=True, **DROPOUT, shard_spec=split
        ),
        jax.nn.dot_product_attention,
        [QUERY, KEYS, VALUES],
        ATTENTION,
        floor=1,
    ),
    "merge_attention": Case(in_halves, None, [QUERY, KEYS, VALUES], ATTENTION),
    "ring": Case(
        lambda split, *xs: jaxops.dot_product_attention(
            *xs, is_causal=True, **DROPOUT, shard_spec=split
        ),
        None,
        SEQUENCE,
        ATTENTION,
        floor=1,
        exchange="collective-permute",
        packed=6,  # Keys, values and their float32 gradients, all as 16-bit words.
    ),
    "linear": Case(
        lambda split, *xs: jaxops.linear(*xs, "gelu", **DROPOUT, shard_spec=split),
        lambda x, kernel, bias: jax.nn.gelu(x @ kernel + bias),
        [X, UP, BIAS],
        "hidden_layer",
        out=UNITS,
    ),
    "mlp": Case(
        swiglu,
        lambda x, up, gate, down: (jax.nn.silu(x @ gate) * (x @ up)) @ down,
        [X, UP, GATE, DOWN],
        HIDDEN_LAYER,
    ),
    "fp8": Case(
        lambda split, x, kernel: jaxops.fp8_dot_general(
            x, kernel.astype(x.dtype), (((2,), (0,)), ((), ()))
        ),
        jnp.matmul,
        [X, UP],
        "fp8_rows fp8_maxima fp8_codes fp8_product",
        out=UNITS,
    ),
    "moe": Case(
        mixture,
        every_expert,
        [
            X,
            (normal(23, (BATCH, LENGTH, 4)), ROWS),
            (normal(24, (4, WIDTH, HIDDEN)) / 12, P("model", "fsdp")),
            (normal(25, (4, HIDDEN, WIDTH)) / 16, P("model", None, "fsdp")),
        ],
        "experts_hidden_layer experts_hidden_layer_backward",
    ),
    "ragged_dot": Case(
        lambda split, *arrays: grouped(jaxops.ragged_dot, *arrays),
        lambda *arrays: grouped(jax.lax.ragged_dot, *arrays),
        [X, ((normal(26, (2, WIDTH, HIDDEN)) / 12).astype(jnp.bfloat16), P(None, None, "model"))],
        "grouped_product grouped_outer_product",
        out=UNITS,
    ),
    "lora": Case(
        lambda split, x, a, b, y: jaxops.lora(x, a, b, add_to=y, **DROPOUT, shard_spec=split),
        lambda x, a, b, y: y + x @ a @ b,
        [
            X,
            weights(18, WIDTH, 16, spec=P("fsdp")),
            weights(19, 16, HIDDEN, spec=P(None, "model")),
            Z,
        ],
        "lora_down lora_up lora_up_backward lora_down_backward",
        out=UNITS,
    ),
    "softmax_cross_entropy": Case(
        lambda split, logits, labels: jaxops.softmax_cross_entropy(logits, labels, z_loss=0.1),
        losses,
        [Z, (LABELS, ROWS)],
        "cross_entropy cross_entropy_backward",
        out=ROWS,
    ),
    "cross_entropy": Case(
        lambda split, probs, labels: jaxops.cross_entropy(probs, labels),
        None,
        [(PROBABILITIES, TOKENS), (LABELS, TOKENS)],
        "cross_entropy cross_entropy_backward",
    ),
    "linear_cross_entropy": Case(
        lambda split, *xs: jaxops.linear_cross_entropy(*xs, reduction="none"),
        lambda x, kernel, labels: losses(x @ kernel, labels),
        [X, TO_CLASSES, (LABELS * 4, ROWS)],
        HEAD,
    ),
    "linear_log_probs": Case(
        lambda split, *xs: jaxops.linear_log_probs(*xs, temperature=0.7, return_entropy=True),
        lambda x, kernel, labels: (
            losses(z := x @ kernel, labels),
            optax.softmax_cross_entropy(z, jax.nn.softmax(z)),
        ),
        [X, TO_CLASSES, (LABELS * 4, ROWS)],
        HEAD,
    ),
    "linear_kl_divergence": Case(
        lambda split, *xs: jaxops.linear_kl_divergence(*xs, reduction="none"),
        lambda x, kernel, teacher_x, other: divergences(teacher_x @ other, x @ kernel),
        [X, TO_CLASSES, RESIDUAL, weights(23, WIDTH, CLASSES, spec=TO_CLASSES[1])],
        "head_sums head_comparison divergence_backward",
        gradients=(0, 1),
    ),
    "math": Case(
        lambda split, x: with_kernel(jaxops.math.tanh, x), None, [Z], "math_tanh", exact=True
    ),
    "row_max": Case(
        lambda split, x: with_kernel(jaxops.math.row_max, x),
        lambda x: x.max(-1),
        [Z],
        "row_max",
        out=ROWS,
        exact=True,
    ),
    "stochastic_round": Case(
        lambda split, x: jaxops.stochastic_round(KEY, x, jnp.bfloat16, shard_spec=split),
        None,
        [(normal(22, Z[0].shape), UNITS)],
        "stochastic_round",
        exact=True,
    ),
    "adamw": Case(
        optimizer_step, None, [Z, OTHER], "adamw apply_updates", gradients=(), exact=True
    ),
    "selections": Case(
        selections,
        None,
        [(normal(21, (4, 8192)), P("data", "model"))],
        "sparsify_top_k sparsify_threshold sparsify_scatter sparsify_zero_below",
        gradients=(),
        exact=True,
        exchange="all-gather",
    ),
    "all_reduce": Case(
        over_rows(sparse_sum),
        None,
        [GRADIENTS],
        "sparsify_scatter",
        gradients=(),
        exact=True,
        exchange="all-gather",
    ),
    "sparse_all_reduce": Case(
        over_rows(sparse_mean),
        None,
        [GRADIENTS],
        "sparsify_top_k sparsify_scatter",
        gradients=(),
        exact=True,
        exchange="all-gather",
    ),
}
for name, kernels in dict(
    mlp="fp8_hidden_rows fp8_hidden_codes", moe="fp8_grouped_product"
).items():
    call = functools.partial(CASES[name].call, quantize="fp8")
    CASES[f"fp8_{name}"] = dataclasses.replace(CASES[name], call=call, kernels=kernels)
