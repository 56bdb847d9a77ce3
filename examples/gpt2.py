"""GPT-2 on jaxops layers, read from and written to Hugging Face's format.

Its modules have the names that the checkpoints use, so every tensor maps to one parameter.
"""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import jaxops
import jaxops.nnx

Branch = tuple[jax.Array, jax.Array | None]  # A product, and the bias that the next norm adds.

CONFIG, TOKENIZER, WEIGHTS = "config.json", "tokenizer.json", "model.safetensors"
ACTIVATIONS = {"gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "gelu": "gelu_exact"}
# The values of config.json that this model implements, where GPT-2's variants have others.
SUPPORTED: dict[str, list[Any]] = {
    "activation_function": list(ACTIVATIONS),
    "add_cross_attention": [False],
    "scale_attn_by_inverse_layer_idx": [False],
    "scale_attn_weights": [True],
    "tie_word_embeddings": [True],
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of config.json, which default to those of GPT-2 small."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_head: int = 12
    n_layer: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    resid_pdrop: float = 0.1


def make_norm(
    config: Config, rate: float, dtype: DTypeLike, rngs: nnx.Rngs
) -> jaxops.nnx.DropoutAddLayerNorm:
    return jaxops.nnx.DropoutAddLayerNorm(
        config.n_embd, rate, epsilon=config.layer_norm_epsilon, dtype=dtype, rngs=rngs
    )


class Attention(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.heads = config.n_head
        self.c_attn = nnx.Linear(config.n_embd, 3 * config.n_embd, dtype=dtype, rngs=rngs)
        self.c_proj = jaxops.nnx.Linear(config.n_embd, config.n_embd, dtype=dtype, rngs=rngs)
        # Never called: it holds the rate and the keys, and follows train() and eval().
        self.dropout = jaxops.nnx.Dropout(config.attn_pdrop, rngs=rngs)

    def __call__(self, x: jax.Array) -> Branch:
        packed = self.c_attn(x).reshape(*x.shape[:-1], 3, self.heads, -1)
        rate = 0.0 if self.dropout.deterministic else self.dropout.rate
        masks = self.dropout.rngs() if rate and self.dropout.rngs else None
        out = jaxops.dot_product_attention(
            packed, is_causal=True, dropout_rate=rate, dropout_key=masks
        )
        return self.c_proj(out.reshape(x.shape), defer_bias=True)


class MLP(nnx.Module):
    def __init__(self, config: Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width, inner = config.n_embd, config.n_inner or 4 * config.n_embd
        self.c_fc = jaxops.nnx.LinearActivation(
            width, inner, activation=ACTIVATIONS[config.activation_function], dtype=dtype, rngs=rngs
        )
        self.c_proj = jaxops.nnx.Linear(inner, width, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> Branch:
        return self.c_proj(self.c_fc(x), defer_bias=True)


class Block(nnx.Module):
    """Each norm first drops out the branch before it, and adds that to the residual stream."""

    def __init__(self, config: Config, input_rate: float, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.ln_1 = make_norm(config, input_rate, dtype, rngs)
        self.attn = Attention(config, dtype, rngs)
        self.ln_2 = make_norm(config, config.resid_pdrop, dtype, rngs)
        self.mlp = MLP(config, dtype, rngs)

    def __call__(self, branch: Branch, residual: jax.Array | None) -> tuple[Branch, jax.Array]:
        x, bias = branch
        x, residual = self.ln_1(x, residual, input_bias=bias)
        x, bias = self.attn(x)
        x, residual = self.ln_2(x, residual, input_bias=bias)
        return self.mlp(x), residual


class GPT2(nnx.Module):
    """The branches compute in `dtype`. Parameters and the residual stream are float32."""

    def __init__(self, config: Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.config = config
        self.wte = nnx.Embed(config.vocab_size, config.n_embd, rngs=rngs)
        self.wpe = nnx.Embed(config.n_positions, config.n_embd, rngs=rngs)
        rates = [config.embd_pdrop] + [config.resid_pdrop] * (config.n_layer - 1)
        self.h = nnx.List([Block(config, rate, dtype, rngs) for rate in rates])
        self.ln_f = make_norm(config, config.resid_pdrop, dtype, rngs)

    def features(self, tokens: ArrayLike) -> jax.Array:
        tokens = jnp.asarray(tokens)
        x, bias, residual = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[-1])), None, None
        for block in self.h:
            (x, bias), residual = block((x, bias), residual)
        return self.ln_f(x, residual, input_bias=bias)[0]

    def logits(self, features: jax.Array) -> jax.Array:
        # GPT-2's logits often lie below -64, where bfloat16 would round them to halves.
        table = self.wte.embedding[...].astype(features.dtype)
        return jnp.einsum("...d,vd->...v", features, table, preferred_element_type=jnp.float32)

    def __call__(self, tokens: ArrayLike) -> jax.Array:
        """From (batch, length) tokens, the float32 logits of the token after each."""
        return self.logits(self.features(tokens))


class Checkpoint:
    """A model in a folder or on the Hugging Face Hub. Its faults exit with one line.

    The weights, which are the large download, aren't touched before `load`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.settings = self._read(CONFIG, lambda path: dict(json.loads(path.read_bytes())))
        if (kind := self.settings.get("model_type")) != "gpt2":
            raise SystemExit(f"error: {name} is not a GPT-2: its model_type is {kind!r}")
        for field, allowed in SUPPORTED.items():
            if (value := self.settings.get(field, allowed[0])) not in allowed:
                raise SystemExit(f"error: {name} has {field} = {value!r}: use one with {allowed}")
        fields = self.settings.keys() & {field.name for field in dataclasses.fields(Config)}
        self.config = Config(**{field: self.settings[field] for field in fields})
        self._tokenizer_json = self._read(TOKENIZER, lambda path: path.read_text("utf-8"))
        self.tokenizer = self._read(TOKENIZER, _tokenizer)
        if (size := self.tokenizer.get_vocab_size()) > self.config.vocab_size:
            raise SystemExit(
                f"error: {name} has {size} tokens in {TOKENIZER} but {self.config.vocab_size} in "
                f"{CONFIG}: use the tokenizer that the model was trained with"
            )

    def load(self, dtype: DTypeLike, seed: int = 0, dropout: float | None = None) -> GPT2:
        """The model in training mode. `dropout` replaces the rates that it was saved with."""
        config = self.config
        if dropout is not None:
            config = dataclasses.replace(
                config, embd_pdrop=dropout, attn_pdrop=dropout, resid_pdrop=dropout
            )
        tensors = self._read(WEIGHTS, safetensors.numpy.load_file)
        tensors = {name.removeprefix("transformer."): value for name, value in tensors.items()}

        def make() -> GPT2:
            return GPT2(config, dtype, nnx.Rngs(seed))

        # Only the dropout keys are computed: the parameters stay shapes until they are replaced.
        model = nnx.eval_shape(make)
        nnx.update(model, jax.jit(lambda: nnx.state(make(), nnx.RngState))())
        for name, parameter in _parameters(model).items():
            found = tensors[name].shape if name in tensors else "none"
            if found != parameter.shape:
                raise SystemExit(
                    f"error: {self.name}: {CONFIG} needs a tensor {name} of shape "
                    f"{parameter.shape}, and {WEIGHTS} has {found}"
                )
            parameter.set_value(jnp.asarray(tensors[name], jnp.float32))
        return model

    def save(self, model: GPT2, folder: Path) -> None:
        """Writes `model` with this checkpoint's tokenizer, for this class or for Transformers."""
        settings = self.settings | dataclasses.asdict(model.config)
        settings |= {field: "float32" for field in ("dtype", "torch_dtype") if field in settings}
        # safetensors writes an array's memory as it lies, and reads it back as rows.
        tensors = {
            f"transformer.{name}": np.ascontiguousarray(p[...])
            for name, p in _parameters(model).items()
        }
        (folder / CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
        (folder / TOKENIZER).write_text(self._tokenizer_json, "utf-8")
        safetensors.numpy.save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})

    def _read(self, file: str, parse: Callable[[Path], Any]) -> Any:
        path = Path(self.name, file)
        if not path.parent.is_dir():
            try:
                path = Path(huggingface_hub.hf_hub_download(self.name, file))
            except Exception as error:  # A broken transfer raises whatever the HTTP library does.
                raise SystemExit(
                    f"error: {self.name} is not a folder, and the Hugging Face Hub gave no {file} "
                    f"for that name: {_first_line(error)}"
                ) from None
        elif not path.is_file():
            raise SystemExit(
                f"error: {self.name} has no {file}: a GPT-2 folder holds {CONFIG}, {TOKENIZER} "
                f"and {WEIGHTS}"
            )
        try:
            return parse(path)
        except Exception as error:  # tokenizers raises no narrower type before 1.0.
            raise SystemExit(
                f"error: cannot read {path}: {_first_line(error)}. If it was cut off, delete it "
                "and download it again"
            ) from None


def _tokenizer(path: Path) -> Any:
    tokenizer: Any = tokenizers.Tokenizer.from_file(str(path))
    # Saved settings would cut a whole text down to one context, or pad it.
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0.
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _parameters(model: GPT2) -> dict[str, Any]:
    """By their names in a checkpoint, which calls every kernel, scale and embedding `weight`."""
    return {
        ".".join([*map(str, path[:-1]), "bias" if path[-1] == "bias" else "weight"]): node
        for path, node in nnx.iter_graph(model)
        if isinstance(node, nnx.Param)
    }


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
