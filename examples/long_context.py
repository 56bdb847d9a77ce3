"""Trains the byte-level transformer on long sequences, each split across all the devices.

Only the batch's sharding says so: the model is that of train_lm.py. The dropout masks are those of
one device, so the losses do not depend on --devices. To try it without GPUs, set
JAX_NUM_CPU_DEVICES=4.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from tqdm import tqdm

import corpus
import jaxops
import recipe
from model import Config, Transformer

REPORTS = 10


class Run(NamedTuple):
    losses: list[float]
    temporary_bytes: int  # on each device


def train(model: Transformer, text: np.ndarray, mesh: Mesh, args: argparse.Namespace) -> Run:
    graph, state = nnx.split((model, recipe.make_optimizer(model, args.learning_rate, args.steps)))
    whole, along_sequence = NamedSharding(mesh, jax.P()), NamedSharding(mesh, jax.P(None, "seq"))

    def step(
        state: nnx.State, tokens: jax.Array, targets: jax.Array
    ) -> tuple[nnx.State, jax.Array]:
        def loss_of(model: Transformer) -> jax.Array:
            return jaxops.softmax_cross_entropy(model(tokens), targets).mean()

        model, optimizer = nnx.merge(graph, state)
        loss, gradients = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), loss

    state = jax.device_put(state, whole)
    batch_type = jax.ShapeDtypeStruct((args.batch, args.context), np.int32, sharding=along_sequence)
    jitted = jax.jit(step, out_shardings=whole, donate_argnums=0)
    compiled = jitted.lower(state, batch_type, batch_type).compile()
    memory = compiled.memory_analysis()
    run = Run([], memory.temp_size_in_bytes if memory else 0)
    print(f"Each device needs {run.temporary_bytes / 2**20:,.1f} MiB of temporaries.", flush=True)

    rng = np.random.default_rng(args.seed)
    for number in tqdm(range(1, args.steps + 1), unit="step"):
        start, batch = time.perf_counter(), corpus.windows(text, rng, args.batch, args.context)
        state, loss = compiled(
            state, *jax.device_put((batch[:, :-1], batch[:, 1:]), along_sequence)
        )
        run.losses.append(float(loss))
        if number % max(args.steps // REPORTS, 1) == 0:
            speed = args.batch * args.context / (time.perf_counter() - start)
            tqdm.write(f"step {number:5}  loss {run.losses[-1]:.3f}  {speed:,.0f} tokens/s")
    return run


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="UTF-8 (default: Python's language reference)"
    )
    sizes = dict(devices=jax.device_count(), context=4096, steps=30, batch=1, layers=2)
    args = recipe.parse(parser, argv, sizes, Config.dropout, learning_rate=3e-3)
    if args.devices > jax.device_count():
        parser.error(f"--devices must be at most {jax.device_count()}, got {args.devices}")
    if args.context % (2 * args.devices):
        parser.error(
            f"--context must be a multiple of {2 * args.devices}, to give each device an early "
            f"and a late piece, got {args.context}"
        )
    return args


def main(argv: Sequence[str] | None = None) -> Run:
    args = parse(argv)
    text, _ = corpus.load(args.text, args.context)
    devices = jax.devices()[: args.devices]
    dtype = jnp.float32 if devices[0].platform == "cpu" else jnp.bfloat16
    config = Config(args.context, layers=args.layers, dropout=args.dropout, dtype=dtype)
    print(
        f"Training on sequences of {args.context:,} bytes, split across {len(devices)} "
        f"{devices[0].device_kind} device{'s' * (len(devices) > 1)}",
        flush=True,
    )
    return train(Transformer(config, nnx.Rngs(args.seed)), text, Mesh(devices, ("seq",)), args)


if __name__ == "__main__":
    main()
