"""Settings that hold for a block of code. Outside any, an environment variable gives each."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax

_VALUES = dict(
    backend=("cuda", "pallas", "xla"),
    product_kernels=("fused", "all", "separate"),
    attention_kernels=("sm80", "sm86"),
)
# JAX makes it part of the key of every jit, so a function is traced again when it changes.
_scope = jax.make_user_context(())


@contextlib.contextmanager
def config(**settings: str | None) -> Iterator[None]:
    """Changes settings within a `with` block, also for functions that `jax.jit` has traced.

    A setting overrides the environment variable of its name, such as JAXOPS_BACKEND. None gives
    jaxops the choice.

    Args:
      **settings: Any of `backend` ("cuda", "pallas" or "xla", for each call that names none),
        `product_kernels` ("fused", "all" or "separate") and `attention_kernels` ("sm80" or "sm86").
    """
    for name, value in settings.items():
        if name not in _VALUES:
            raise TypeError(f"the settings are {_listed(_VALUES, 'and')}, got {name!r}. Pick one.")
        checked(name, value)
    with _scope(tuple(sorted((dict(_scope.value) | settings).items()))):
        yield


def current(name: str) -> Any:
    """A setting's value, or None. Read it while tracing the caller's function, not in a kernel."""
    if name in (scoped := dict(_scope.value)):
        return scoped[name]
    variable = f"JAXOPS_{name.upper()}"
    return checked(name, os.environ.get(variable) or None, variable)


def checked(name: str, value: Any, source: str | None = None) -> Any:
    """The value, if the setting can take it."""
    if value is not None and value not in _VALUES[name]:
        raise ValueError(
            f"{source or name} must be {_listed(_VALUES[name], 'or')}, got {value!r}. "
            "Leave it unset to get the fastest."
        )
    return value


def _listed(names: Any, conjunction: str) -> str:
    *others, last = map(repr, names)
    return f"{', '.join(others)} {conjunction} {last}"
