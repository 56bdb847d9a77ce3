"""Compiles and times a training step."""

import dataclasses
import functools
import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from benchmarks.measure import Record
from benchmarks.models.transformer import Config, Transformer, Variant

STEPS, ROUNDS = 20, 5
OPTIMIZER = optax.adamw(1e-4)


def make_batch(config: Config) -> tuple[Array, Array, Array]:
    """Random tokens, positions and labels."""
    targets = config.batch, config.predicted or config.length
    keys = jax.random.split(jax.random.key(0), 4)
    shortest = config.length // 4 if config.padded else config.length
    lengths = jax.random.randint(keys[3], (config.batch, 1), shortest, config.length + 1)
    tokens = jax.random.randint(keys[0], (config.batch, config.length), 1, config.vocabulary)
    return (
        tokens * (jnp.arange(config.length) < lengths),
        jax.random.randint(keys[1], targets, 0, lengths),
        jax.random.randint(keys[2], targets, 0, config.vocabulary),
    )


def make_state(config: Config) -> Any:
    """The parameters, the optimizer's state and a key. They serve every variant."""

    def initialize(batch: Any) -> Any:
        model = Transformer(dataclasses.replace(config, layers=1), Variant("flax", 0))
        return model.init(jax.random.key(1), *batch)["params"]

    # All blocks start alike, which changes no timing and spares compiling twelve initializers.
    first = jax.jit(initialize)(make_batch(config))
    params = {
        name.replace("0", str(layer)): value
        for name, value in first.items()
        for layer in range(config.layers)
    }
    return params, OPTIMIZER.init(params), jax.random.key(2)


def training_step(config: Config, variant: Variant) -> Callable[..., Any]:
    """`(state, batch) -> (state, loss)`."""

    def step(state: Any, batch: Any) -> Any:
        params, moments, key = state
        key, dropout_key = jax.random.split(key)

        def loss(params: Any) -> Any:
            model = Transformer(config, variant)
            return model.apply({"params": params}, *batch, rngs={"dropout": dropout_key})

        value, gradients = jax.value_and_grad(loss)(params)
        updates, moments = OPTIMIZER.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments, key), value

    return step


def compile_step(config: Config, variant: Variant) -> jax.stages.Compiled:
    types = jax.eval_shape(lambda: (make_state(config), make_batch(config)))
    lowered = jax.jit(training_step(config, variant), donate_argnums=0).lower(*types)
    # cuDNN's dropout aborts the process inside a CUDA graph.
    no_graphs = variant.attention == "cudnn" and variant.rate
    return lowered.compile({"xla_gpu_enable_command_buffer": ""} if no_graphs else None)


class Trainer:
    """A compiled step with a state of its own."""

    def __init__(self, config: Config, variant: Variant, state: Any, batch: Any) -> None:
        # XLA tunes each matrix product once in a process. This keeps that from the first variant.
        compile_step(dataclasses.replace(config, layers=1), variant)
        start = time.perf_counter()
        self._step = compile_step(config, variant)
        self._compile_seconds = time.perf_counter() - start
        self._state, self._batch = jax.tree.map(lambda x: x.copy(), state), batch

    def train(self, count: int) -> float:
        """Takes some steps, and returns the last loss."""
        for _ in range(count):
            self._state, loss = self._step(self._state, self._batch)
        return float(loss)

    def describe(self) -> Record:
        memory = self._step.memory_analysis()
        return {
            "temporaries": memory and memory.temp_size_in_bytes,
            "compile_seconds": self._compile_seconds,
        }


def measure(trainers: Mapping[str, Trainer]) -> dict[str, Record]:
    """The trainers take turns, because a GPU at its power limit slows as it warms up."""
    first_losses = {name: trainer.train(1) for name, trainer in trainers.items()}
    rounds: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(1 + ROUNDS):
        for name, trainer in trainers.items():
            seconds = timeit.timeit(functools.partial(trainer.train, STEPS), number=1)
            rounds[name].append(1e3 * seconds / STEPS)
    return {
        name: {
            "ms": statistics.median(rounds[name][1:]),
            "rounds": rounds[name][1:],
            **trainer.describe(),
            "first_loss": first_losses[name],
            "last_loss": trainer.train(1),
        }
        for name, trainer in trainers.items()
    }
