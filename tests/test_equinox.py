"""The decoder of docs/equinox.md, against the same model in Equinox's own layers."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from tests.devices import h100
from tests.helpers import ROOT, assert_close

PAGE = {}
exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/equinox.md").read_text(), re.S)[1], PAGE)
TOKENS = np.random.default_rng(0).integers(512, size=(2, 17), dtype=np.int32)


@eqx.filter_value_and_grad
def stock(model, tokens):
    def example(tokens):
        x = jax.vmap(model.embedding)(tokens)
        for block in model.blocks:
            qkv = jax.vmap(block.qkv)(jax.vmap(block.norms[0])(x))
            q, k, v = qkv.reshape(len(x), 3, block.heads, -1).swapaxes(0, 1)
            attended = jax.nn.dot_product_attention(q, k, v, is_causal=True)
            x += jax.vmap(block.out)(attended.reshape(x.shape))
            h = jax.vmap(block.norms[1])(x)
            x += jax.vmap(block.down)(jax.nn.silu(jax.vmap(block.gate)(h)) * jax.vmap(block.up)(h))
        return x @ model.embedding.weight.T

    logits = jax.vmap(example)(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def test_the_loss_and_gradients_are_those_of_equinox():
    model = eqx.filter_jit(PAGE["Decoder"])(512, 32, 48, 2, 1, jax.random.key(0))
    with jax.default_matmul_precision("highest"):
        ours, theirs = (
            eqx.filter_jit(f)(model, TOKENS) for f in (PAGE["loss_and_gradients"], stock)
        )
    assert_close(jax.tree.leaves(ours), jax.tree.leaves(theirs), 1e-4, floor=0.1)


@pytest.mark.h100
def test_a_gpu_runs_the_fused_kernels_and_copies_no_weights():
    model = eqx.filter_eval_shape(PAGE["Decoder"], 512, 256, 640, 2, 1, jax.random.key(0))
    model = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, jnp.bfloat16), model)
    with jaxops.config(product_kernels="all"):
        program = h100.compiled(lambda *args: PAGE["loss_and_gradients"](*args), model, TOKENS)
    assert {"hidden_layer", "hidden_layer_backward", "attention_backward"} <= set(
        h100.kernels(program)
    )
    assert not re.search(r"bf16\[(640,256|256,640)\]\S* (transpose|copy)\(", program.as_text())
