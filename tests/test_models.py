"""The benchmark's models compute the same with stock layers and with those of jaxops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.models import steps
from benchmarks.models.transformer import Config, Transformer, Variant


@pytest.mark.parametrize(("predicted", "padded"), [(None, False), (3, True)])
def test_variants_agree_without_dropout(predicted, padded):
    config = Config(2, 16, 50, predicted, padded, layers=2, width=32, heads=2, dtype=jnp.float32)
    (params, _, _), batch = steps.make_state(config), steps.make_batch(config)

    def loss_and_gradients(kind):
        model = Transformer(config, Variant(kind, 0))
        return jax.jit(jax.value_and_grad(lambda p: model.apply({"params": p}, *batch)))(params)

    with jax.default_matmul_precision("highest"):
        ours, stock = map(loss_and_gradients, ["jaxops", "flax"])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5), ours, stock)
