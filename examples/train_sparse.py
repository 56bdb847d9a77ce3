"""Trains a byte-level model on several devices twice: with dense gradients, and with sparse ones.

It runs under pmap, on every accelerator or else on simulated CPU devices. With --processes, the
CPU devices are shared out among processes on this machine, and the losses stay the same.
"""

import argparse
import functools
import multiprocessing
import multiprocessing.connection
import socket
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P, lax

import corpus
import jaxops
from jaxops.optax import sparse_all_reduce

AXIS = "data"
CONTEXT = 8
EMBEDDING = 16
HIDDEN = 256
BATCH = 64  # on each device
DROPOUT = 0.1
LEARNING_RATE = 3e-3
REPORTS = 10

Params = dict[str, Any]


def initial_params(rng: np.random.Generator) -> Params:
    def weights(inputs: int, outputs: int) -> np.ndarray:
        return rng.standard_normal((inputs, outputs), np.float32) / inputs**0.5

    return {
        "embedding": rng.standard_normal((256, EMBEDDING), np.float32),
        "hidden": weights(CONTEXT * EMBEDDING, HIDDEN),
        "output": weights(HIDDEN, 256),
    }


def drop(x: jax.Array, step: jax.Array) -> jax.Array:
    # With shard_spec, each device takes its own rows of one mask for the whole batch.
    return jaxops.dropout(jax.random.key(0), x, DROPOUT, offset=step, shard_spec=P(AXIS))


def loss_of(params: Params, batch: jax.Array, step: jax.Array) -> jax.Array:
    """Of a perceptron that predicts each window's last byte from the others."""
    embedded = params["embedding"][batch[:, :-1]].reshape(len(batch), -1)
    logits = drop(jax.nn.relu(embedded @ params["hidden"]), step) @ params["output"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, -1]).mean()


def trainer(
    average: optax.GradientTransformation, params: Params
) -> Callable[[np.ndarray, int], float]:
    """A function that takes one step on this process's part of a batch, and returns the loss."""
    optimizer = optax.chain(average, optax.adam(LEARNING_RATE))

    @functools.partial(jax.pmap, axis_name=AXIS, in_axes=(0, 0, 0, None))
    def train_step(params: Any, state: Any, batch: jax.Array, step: jax.Array) -> tuple[Any, ...]:
        loss, gradients = jax.value_and_grad(loss_of)(params, batch, step)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, lax.pmean(loss, AXIS)

    params = jax.tree.map(lambda x: np.stack([x] * jax.local_device_count()), params)
    state = jax.pmap(optimizer.init)(params)

    def advance(batch: np.ndarray, step: int) -> float:
        nonlocal params, state
        params, state, loss = train_step(params, state, batch, step)
        return np.asarray(loss)[0]

    return advance


def mask_checksum() -> int:
    """Of the first step's dropout mask, gathered from every device."""
    gather = jax.pmap(lambda x: lax.all_gather(drop(x, jnp.int32(1)) != 0, AXIS), AXIS)
    masks = gather(np.ones((jax.local_device_count(), BATCH, HIDDEN), np.float32))
    return zlib.crc32(np.asarray(masks)[0].tobytes())


def train(args: argparse.Namespace, text: np.ndarray) -> None:
    def say(line: str) -> None:
        if jax.process_index() == 0:
            print(line, flush=True)

    rng = np.random.default_rng(0)
    params = initial_params(rng)
    size = sum(x.size for x in params.values())
    say(
        f"Training {size:,} parameters on {jax.device_count()} x {jax.devices()[0].device_kind}, "
        f"processes: {jax.process_count()}, dropout mask checksum: {mask_checksum():08x}"
    )
    dense = trainer(optax.stateless(lambda gradients, _: lax.pmean(gradients, AXIS)), params)
    sparse = trainer(sparse_all_reduce(AXIS, fraction=args.fraction), params)
    # A device's message: a float32 for each parameter, or a float32 and an int32 for each entry.
    dense_bytes, sparse_bytes = 4 * size, 8 * max(1, round(args.fraction * size))

    say(f"{'step':>6}{'dense loss':>13}{'bytes a step':>14}{'sparse loss':>14}{'bytes a step':>14}")
    losses = []
    for step in range(1, args.steps + 1):
        # Every process draws the whole batch, and keeps the rows of its own devices.
        batch = corpus.windows(text, rng, jax.device_count() * BATCH, CONTEXT)
        batch = batch.reshape(jax.process_count(), -1, BATCH, CONTEXT + 1)[jax.process_index()]
        losses.append((dense(batch, step), sparse(batch, step)))
        if step in (1, args.steps) or step % max(args.steps // REPORTS, 1) == 0:
            dense_loss, sparse_loss = np.mean(losses, 0)
            say(f"{step:6}{dense_loss:13.3f}{dense_bytes:14,}{sparse_loss:14.3f}{sparse_bytes:14,}")
            losses.clear()


def worker(args: argparse.Namespace, text: np.ndarray, address: str, index: int) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", args.cpu_devices // args.processes)
    jax.distributed.initialize(
        address,
        args.processes,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    train(args, text)
    jax.distributed.shutdown()


def launch(args: argparse.Namespace, text: np.ndarray) -> None:
    """Runs the workers. If one fails, the rest would wait for it, so they are stopped."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    spawn = multiprocessing.get_context("spawn")
    workers = [
        spawn.Process(target=worker, args=(args, text, address, index))
        for index in range(args.processes)
    ]
    for process in workers:
        process.start()
    try:
        while running := [process.sentinel for process in workers if process.is_alive()]:
            if any(process.exitcode for process in workers):
                break
            multiprocessing.connection.wait(running)
        if codes := [process.exitcode for process in workers if process.exitcode]:
            raise SystemExit(f"error: a process ended with status {codes[0]}")
    finally:
        for process in workers:
            process.kill()  # jax.distributed takes SIGTERM as a notice, and carries on.


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="default: Python's language reference"
    )
    sizes = {"steps": 1000, "processes": 1, "cpu-devices": 4}
    for name, default in (sizes | {"fraction": 0.01}).items():
        parser.add_argument(
            f"--{name}", type=type(default), default=default, help="default: %(default)s"
        )
    args = parser.parse_args(argv)
    for name in sizes:
        if (value := getattr(args, name.replace("-", "_"))) < 1:
            parser.error(f"--{name} must be at least 1, got {value}")
    if args.cpu_devices % args.processes:
        parser.error(
            "--cpu-devices must be a multiple of --processes, "
            f"got {args.cpu_devices} and {args.processes}"
        )
    if not 0 < args.fraction <= 1:
        parser.error(f"--fraction must be above 0 and at most 1, got {args.fraction}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    text, _ = corpus.load(args.text, CONTEXT)
    if args.processes > 1:
        launch(args, text)
    else:
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
        train(args, text)


if __name__ == "__main__":
    main()
