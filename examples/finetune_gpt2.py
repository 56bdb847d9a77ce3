"""Fine-tunes a pretrained GPT-2 on a text file with jaxops layers, then prints a sample."""

import argparse
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from tqdm import tqdm

import corpus
import jaxops
import recipe
from gpt2 import GPT2, Checkpoint

VALIDATION_WINDOWS = 32
PROMPT_TOKENS = 16
SAMPLE_TOKENS = 48
TEMPERATURE = 0.7


def activation_dtype() -> DTypeLike:
    return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


def loss_of(model: GPT2, batch: np.ndarray) -> jax.Array:
    logits = model(batch[:, :-1])
    return jaxops.softmax_cross_entropy(logits, batch[:, 1:], overwrite_logits=True).mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: GPT2, optimizer: nnx.Optimizer, batch: np.ndarray) -> jax.Array:
    loss, gradients = nnx.value_and_grad(loss_of)(model, batch)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def evaluate(model: GPT2, windows: np.ndarray) -> jax.Array:
    """The loss without dropout, a window at a time so that the logits stay small."""
    model = nnx.view(model, deterministic=True)
    return jax.lax.map(lambda window: loss_of(model, window[None]), windows).mean()


def train(model: GPT2, tokens: np.ndarray, args: argparse.Namespace) -> None:
    optimizer = recipe.make_optimizer(model, args.learning_rate, args.steps)
    rng = np.random.default_rng(args.seed)
    with tqdm(range(args.steps), unit="step") as bar:
        for step in bar:
            batch = corpus.windows(tokens, rng, args.batch, args.context)
            loss = float(train_step(model, optimizer, batch))
            if not math.isfinite(loss):
                raise SystemExit(
                    f"error: the loss is {loss} at step {step + 1}: lower --learning-rate"
                )
            bar.set_postfix_str(f"training loss {loss:.3f}", refresh=False)


@nnx.jit
def sample(model: GPT2, prompt: np.ndarray, key: jax.Array) -> jax.Array:
    """`prompt` and its continuation. Causal attention ignores the places not yet filled."""
    model = nnx.view(model, deterministic=True)
    length = min(len(prompt) + SAMPLE_TOKENS, model.config.n_positions + 1)

    def step(place: jax.Array, tokens: jax.Array) -> jax.Array:
        logits = model.logits(model.features(tokens[None, :-1])[0, place - 1])
        token = jax.random.categorical(jax.random.fold_in(key, place), logits / TEMPERATURE)
        return tokens.at[place].set(token)

    return jax.lax.fori_loop(len(prompt), length, step, jnp.pad(prompt, (0, length - len(prompt))))


def prepare(folder: Path) -> None:
    """Finds out before training whether the result can be saved, and with nothing overwritten."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if any(folder.iterdir()):
            raise SystemExit(f"error: {folder} is not empty: give --save a new or empty folder")
    except OSError as error:
        raise SystemExit(f"error: cannot save to {folder}: {error.strerror}") from None


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, metavar="FILE", help="UTF-8 text")
    parser.add_argument(
        "--model",
        default="distilbert/distilgpt2",
        help="a folder, or a name on the Hugging Face Hub (default: %(default)s)",
    )
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write the result there")
    sizes = {"steps": 100, "batch": 4, "context": 128}
    return recipe.parse(parser, argv, sizes, dropout=None, learning_rate=1e-4)


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    """Returns the validation loss before and after, in nats a token."""
    args = parse(argv)
    text = corpus.read(args.text)
    checkpoint = Checkpoint(args.model)
    if args.context > (limit := checkpoint.config.n_positions):
        raise SystemExit(
            f"error: --context is {args.context}, and {args.model} takes up to {limit}"
        )
    tokens = np.array(checkpoint.tokenizer.encode(text).ids, np.int32)
    training, validation = corpus.split(tokens, args.context, str(args.text), "tokens")
    if args.save:
        prepare(args.save)

    model = checkpoint.load(activation_dtype(), args.seed, args.dropout)
    device = jax.devices()[0].device_kind
    print(f"Fine-tuning {args.model} on {len(training):,} tokens, on {device}", flush=True)
    held_out = np.lib.stride_tricks.sliding_window_view(validation, args.context + 1)
    held_out = held_out[:: max(args.context, math.ceil(len(held_out) / VALIDATION_WINDOWS))]
    before = float(evaluate(model, held_out))
    print(f"Validation loss before: {before:.3f}", flush=True)
    train(model, training, args)
    after = float(evaluate(model, held_out))
    print(f"Validation loss after: {after:.3f}", flush=True)
    if args.save:
        checkpoint.save(model, args.save)
        print(f"Saved to {args.save}", flush=True)

    prompt = validation[: min(PROMPT_TOKENS, args.context)]
    written = sample(model, prompt, jax.random.key(args.seed)).tolist()
    print(f"\nSample:\n{corpus.printable(checkpoint.tokenizer.decode(written))}")
    return before, after


if __name__ == "__main__":
    main()
