"""Turns the Flax layers of a model into those of jaxops.

Each of ours is a subclass of Flax's with the same state, so a layer only changes its class, and
gains the attributes that our constructor would have set.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxops._core import fp8
from jaxops._flax import binding, quantized
from jaxops._flax.attention_fn import attention_fn, is_ours
from jaxops._ops.fp8.api import fp8_dot_general
from jaxops.nnx._attention import MultiHeadAttention
from jaxops.nnx._conversion import Conversion, Layer
from jaxops.nnx._dropout import Dropout
from jaxops.nnx._linear import Linear, LinearActivation
from jaxops.nnx._lora import LoRA, LoRALinear, activates
from jaxops.nnx._norm import LayerNorm, RMSNorm
from jaxops.nnx._rope import dot_product_attention_with_rope, is_stock_rope

_ROPE_DIFFERS = "in decoding, ours turns the query by the cache's index and Flax's does not"
# fp8 saves time in proportion to inputs * outputs, and its casts take it for inputs + outputs.
_LEAST_FOR_FP8 = 800


def convert(
    model: nnx.Module, *, quantize: fp8.Quantize = None, exclude: nnx.filterlib.Filter = None
) -> Conversion:
    """Swaps Flax's attention, norm, dropout and LoRA layers for those of jaxops, in place.

    Parameters, their paths and sharding, random streams, shared layers and train or eval mode stay
    as they are. No array is read, so the model may be abstract, or stacked for `nnx.scan`. A
    subclass of your own stays as it is, and so does a layer for which ours would compute something
    else. Dropout draws other masks than Flax's, and a query that sees no key gives zeros.

    Args:
      model: any NNX module, or one such layer.
      quantize: "fp8" also gives `fp8_dot_general` to each `Linear` and `LinearGeneral` that is
        large enough to gain, such as 1536 x 1536 or 1024 x 3072, attention's projections too.
      exclude: an NNX filter of the layers that `quantize` leaves out, such as
        `nnx.PathContains("lm_head")`.

    Returns:
      A tuple that prints as a table. Each such layer that is not yet of jaxops has an entry, with
      `path`, `type`, `converted` and `reason`. Its `converted` and `left` are the two kinds.
    """
    if not isinstance(model, nnx.Pytree):
        got = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
        raise TypeError(
            f"model must be an instance of nnx.Module, got {got}. Pass the model itself, or "
            "nnx.merge of its parts. In linen, use the layers of jaxops.linen."
        )
    # All are judged before any changes, since a layer's verdict can depend on its parts.
    verdicts = [(path, layer, _verdict(layer)) for path, layer in _modules(model)]
    products = _products(model, exclude) if fp8.checked(quantize) else []
    table = Conversion(
        Layer(path, type(layer).__name__, *verdict)
        for path, layer, verdict in (*verdicts, *products)
        if verdict
    )
    for _, layer, verdict in verdicts:
        if verdict and verdict.converts:
            _swap(layer)
    for _, layer, verdict in products:
        if verdict.converts:
            layer.dot_general = fp8_dot_general
    return table


class _Verdict(NamedTuple):
    converts: bool
    reason: str = ""


class _Rule(NamedTuple):
    """Our class, the attributes that it adds to Flax's, and why a layer can't take it."""

    ours: type
    added: dict[str, Any]
    obstacle: Callable[[Any], str | None]


def _modules(root: Any) -> list[tuple[tuple[Any, ...], nnx.Module]]:
    """A shared module comes once."""
    return [(path, x) for path, x in nnx.iter_graph(root, graph=True) if isinstance(x, nnx.Module)]


def _products(root: Any, exclude: nnx.filterlib.Filter) -> list[tuple[Any, Any, _Verdict]]:
    """The linear layers that are not yet in fp8."""
    excluded = nnx.filterlib.to_predicate(exclude)
    return [
        (path, x, _Verdict(False, "`exclude` names it") if excluded(path, x) else _in_fp8(x))
        for path, x in _modules(root)
        if isinstance(x, nnx.Linear | nnx.LinearGeneral) and not quantized.of(x.dot_general)
    ]


def _in_fp8(layer: Any) -> _Verdict:
    known = nnx.Linear, nnx.LinearGeneral, nnx.LoRALinear, Linear, LinearActivation, LoRALinear
    if type(layer) not in known:
        return _Verdict(False, "it is a subclass: give it dot_general=jaxops.fp8_dot_general")
    if not quantized.is_known(layer.dot_general) or getattr(layer, "dot_general_cls", None):
        return _Verdict(False, "it has a dot_general of its own")
    if layer.precision is not None:
        return _Verdict(False, f"it asks for precision={layer.precision}")
    inputs, outputs = (int(np.prod(x)) for x in (layer.in_features, layer.out_features))
    if inputs * outputs < _LEAST_FOR_FP8 * (inputs + outputs):
        return _Verdict(False, f"at {inputs} x {outputs}, fp8's casts would cost what it saves")
    obstacle = _dtypes(layer.dtype, layer.param_dtype)
    return _Verdict(not obstacle, obstacle or "its products are in fp8")


def _swap(layer: Any) -> None:
    rule = _RULES[type(layer)]
    for name, value in rule.added.items():
        setattr(layer, name, nnx.data(None) if name in ("sinks", "dropout") else value)
    if rule.ours is MultiHeadAttention:
        layer.attention_fn = _our_function(layer.attention_fn)
    object.__setattr__(layer, "__class__", rule.ours)


def _verdict(layer: nnx.Module) -> _Verdict | None:
    """None for a module that is of no concern."""
    kind = type(layer)
    if kind in _RULES:
        return _judge(layer)
    if any(base.__module__.startswith("jaxops.") for base in kind.__mro__):
        return None
    if isinstance(layer, tuple(_RULES)):
        base = next(base for base in kind.__mro__ if base in _RULES).__name__
        return _Verdict(False, f"it is a subclass: derive it from jaxops.nnx.{base}")
    if kind in (nnx.BatchNorm, nnx.GroupNorm, nnx.InstanceNorm):
        return _Verdict(False, "jaxops has no such norm")
    if _is_handwritten(layer):
        return _Verdict(False, "it is not Flax's: call the functions of jaxops in it")
    return None


def _judge(layer: Any) -> _Verdict:
    rule = _RULES[type(layer)]
    if taken := sorted(rule.added.keys() & vars(layer).keys()):
        return _Verdict(False, f"it has an attribute `{taken[0]}`, which ours would act on")
    if obstacle := rule.obstacle(layer):
        return _Verdict(False, obstacle)
    if rule.ours is MultiHeadAttention and _has_flaxs_rope(layer.attention_fn):
        return _Verdict(True, _ROPE_DIFFERS)
    return _Verdict(True)


def _is_handwritten(layer: nnx.Module) -> bool:
    """Whether a module has the name of an attention layer or a norm, and no such layer inside."""
    if type(layer).__module__.startswith("flax."):
        return False
    words = [word for word in ("Attention", "Norm") if word in type(layer).__name__]
    parts = [type(x).__name__ for _, x in _modules(layer) if x is not layer] if words else []
    return any(all(word not in part for part in parts) for word in words)


def _has_flaxs_rope(function: Any) -> bool:
    return binding.unbound(function) is getattr(nnx, "dot_product_attention_with_rope", None)


def _is_our_function(function: Any) -> bool:
    return is_ours(function) or binding.unbound(function) is dot_product_attention_with_rope


def _our_function(function: Any) -> Any:
    if _is_our_function(function):
        return function
    ours = dot_product_attention_with_rope if _has_flaxs_rope(function) else attention_fn
    bound = binding.keywords(function)
    return functools.partial(ours, **bound) if bound else ours


def _attention(layer: nnx.MultiHeadAttention) -> str | None:
    function = layer.attention_fn
    if _is_our_function(function):
        return None
    bound = binding.keywords(function)
    if _has_flaxs_rope(function):
        if not is_stock_rope(bound.get("rope")):
            return "its rope is not Flax's: pass the tables to our layer as `rotary`"
        if layer.decode or layer.cache_index is not None:
            return _ROPE_DIFFERS
    elif binding.unbound(function) is not nnx.dot_product_attention:
        return "it has an attention_fn of its own: call jaxops.nnx.attention_fn in that"
    if replaced := sorted(bound.keys() & {"is_causal", "mask", "dtype", "precision"}):
        return f"Flax ignores the `{replaced[0]}` bound to its attention_fn, and ours would obey it"
    return _dtypes(layer.dtype, layer.param_dtype)


def _norm(layer: nnx.LayerNorm | nnx.RMSNorm) -> str | None:
    for name in ("reduction_axes", "feature_axes"):
        if (axes := getattr(layer, name)) not in (-1, (-1,), [-1]):
            return f"it has {name}={axes}, and the kernels take -1"
    if layer.axis_name is not None:
        return f"its statistics span the devices of axis_name={layer.axis_name!r}"
    return _dtypes(layer.dtype, layer.param_dtype)


def _lora(layer: nnx.LoRA) -> str | None:
    base = layer.base_module
    if activates(base):
        return "its base ends in an activation, before which ours would add the adapter"
    if base is not None and not _gets_its_arguments(base):
        return "ours would keep `deterministic`, `rngs` or `add_to` from its base's call"
    return _dtypes(layer.dtype, layer.param_dtype)


def _gets_its_arguments(base: Any) -> bool:
    """Flax's LoRA passes all of them on. Ours passes its own only where they are named."""
    if type(base) is nnx.LoRA:
        return _judge(base).converts
    parameters = inspect.signature(base).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    names_ours = {"deterministic", "rngs"} <= parameters.keys()
    return type(base) is LoRA or ("add_to" not in parameters and (names_ours or not takes_any))


def _lora_linear(layer: nnx.LoRALinear) -> str | None:
    if type(layer.lora) is not nnx.LoRA or layer.lora.base_module is not None:
        return "its `lora` has been replaced, and ours would not call that"
    return _lora(layer.lora)


def _dtypes(*dtypes: Any) -> str | None:
    floats = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64
    other = [jnp.dtype(x) for x in dtypes if x is not None and jnp.dtype(x) not in floats]
    return f"the kernels take no {other[0]}" if other else None


_RULES: dict[type, _Rule] = {
    nnx.MultiHeadAttention: _Rule(
        MultiHeadAttention,
        dict(logits_soft_cap=None, rotary_interleaved=False, sinks=None),
        _attention,
    ),
    nnx.LayerNorm: _Rule(LayerNorm, dict(scale_offset=0.0), _norm),
    nnx.RMSNorm: _Rule(RMSNorm, dict(scale_offset=0.0), _norm),
    nnx.Dropout: _Rule(Dropout, {}, lambda layer: None),
    nnx.LoRA: _Rule(LoRA, dict(scale=1.0, dropout=None), _lora),
    nnx.LoRALinear: _Rule(LoRALinear, dict(scale=1.0, dropout=None), _lora_linear),
}
