"""What the examples of release 0.1.0 saved.

The archive has two tiny models from its `--save`, and three runs on them with the default options,
each interrupted after the checkpoint of step 50.
"""

import subprocess
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import finetune_gpt2
import finetune_llama
import finetuning
import planning
from step import Step
from tests.helpers import assert_equal

pytest.importorskip("tokenizers", "1", reason="the archive's tokenizers are in the format of 1.0")
pytestmark = pytest.mark.usefixtures("quick_compiles")


class Resumed(Exception):
    pass


def flat(state):
    """Orbax gives a tuple of Optax's back as a dictionary."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): bits(x) for path, x in leaves}


def bits(x):
    is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


@pytest.mark.parametrize(
    ("script", "options", "folder"),
    [
        (finetune_llama, "--model llama", "llama-run"),
        (finetune_llama, "--model llama --lora 16", "lora-run"),
        (finetune_gpt2, "--model gpt2", "gpt2-run"),
    ],
)
def test_a_run_resumes_on_more_devices_with_all_its_state(
    script, options, folder, tmp_path, devices, monkeypatch
):
    def train(trainer, batches, steps, *rest):
        raise Resumed(trainer.state, steps)

    archive = Path(__file__).with_name("release-0.1.0.tar.xz")
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path], check=True)
    devices(jax.devices()[:2])
    monkeypatch.chdir(tmp_path)
    # No step is taken, so none need be compiled.
    monkeypatch.setattr(Step, "compiled", lambda *_: None)
    monkeypatch.setattr(planning, "compiled_bytes", lambda _: 0)
    monkeypatch.setattr(finetuning, "evaluate", lambda *_: 0.0)
    monkeypatch.setattr(finetuning, "train", train)
    with pytest.raises(Resumed) as caught:
        script.main(f"text.txt {options} --checkpoints {folder} --save tuned".split())

    state, steps = caught.value.args
    path, reader = tmp_path / folder / "50" / "state", ocp.PyTreeCheckpointer()
    as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
    how = jax.tree.map(lambda _: as_numpy, reader.metadata(path).item_metadata.tree)
    assert_equal(flat(state), flat(reader.restore(path, restore_args=how)))
    assert steps == range(50, 100) and state["moments"][1][0].count == 50
