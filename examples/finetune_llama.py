"""Fine-tunes a Llama, Mistral, Qwen2, Qwen3 or Qwen3-MoE, in full or with LoRA."""

import argparse
import math
from collections.abc import Sequence

from flax import nnx

import families
import finetuning
import llama
import options


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--lora", type=int, metavar="RANK", help="train adapters of this rank, and nothing else")
    add("--lora-alpha", type=float, help="adapters are scaled by this / RANK (default: 2 * RANK)")
    add("--lora-dropout", type=float, help="of the adapters' inputs (default: 0.1)")
    add(
        "--router-loss",
        type=float,
        metavar="WEIGHT",
        help="of the loss that evens out the experts' loads (default: as config.json says)",
    )
    add("--quantize", choices=["fp8"], help="the operands of the blocks' products")
    args = options.parse(parser, argv, "HuggingFaceTB/SmolLM2-135M")
    if args.router_loss is not None and not 0 <= args.router_loss < math.inf:
        parser.error(f"--router-loss must be 0 or more, got {args.router_loss}")
    if args.lora is None:
        if args.lora_alpha is not None or args.lora_dropout is not None:
            parser.error("--lora-alpha and --lora-dropout need --lora RANK")
        return args
    args.lora_alpha = 2.0 * args.lora if args.lora_alpha is None else args.lora_alpha
    args.lora_dropout = 0.1 if args.lora_dropout is None else args.lora_dropout
    if args.lora < 1:
        parser.error(f"--lora must be at least 1, got {args.lora}")
    if not 0 < args.lora_alpha < math.inf:
        parser.error(f"--lora-alpha must be above 0, got {args.lora_alpha}")
    if not 0 <= args.lora_dropout < 1:
        parser.error(f"--lora-dropout must be from 0 to below 1, got {args.lora_dropout}")
    return args


def main(argv: Sequence[str] | None = None) -> tuple[float, float]:
    """Returns the validation loss before and after, in nats a token."""
    args = parse(argv)

    def adapt(model: llama.Llama) -> None:
        if args.router_loss is not None:
            if not model.config.experts:
                raise SystemExit(f"error: {args.model} has no experts: leave out --router-loss")
            model.router_loss = args.router_loss
        if args.quantize:
            model.use_fp8()
        if args.lora:
            # The model's own dropout draws from `args.seed`.
            rngs = nnx.Rngs((args.seed + 1) % 2**32)
            model.add_adapters(args.lora, args.lora_alpha / args.lora, args.lora_dropout, rngs)

    if args.lora is None:
        return finetuning.run(args, families.Checkpoint, adapt)
    return finetuning.run(args, families.Checkpoint, adapt, llama.Llama.merge_adapters)


if __name__ == "__main__":
    main()
