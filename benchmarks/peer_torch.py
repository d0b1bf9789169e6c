"""One trial of the peer: Transformers' Llama under torch.compile, for a jaxrig config.

Reads the config as JSON on stdin, and prints the result as JSON. It runs in the peer's own
environment, because PyTorch and JAX pin different CUDA libraries.
"""

import json
import sys
import time
from typing import Any

import torch
import transformers


def llama(config: dict[str, Any]) -> transformers.LlamaForCausalLM:
    model = config["model"]
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=model["vocab"],
            hidden_size=model["width"],
            intermediate_size=model["mlp_width"],
            num_hidden_layers=model["layers"],
            num_attention_heads=model["heads"],
            num_key_value_heads=model["kv_heads"],
            max_position_embeddings=config["train"]["seq_len"],
            rope_parameters={"rope_type": "default", "rope_theta": model["rope_theta"]},
            rms_norm_eps=1e-5,
            use_cache=False,
            attn_implementation="sdpa",
        )
    )


def main() -> None:
    config = json.load(sys.stdin)
    train, bench = config["train"], config["bench"]
    device = "cpu" if config["gpu"]["name"] == "cpu" else "cuda"
    torch.manual_seed(train["seed"])
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")  # as JAX does
    with torch.device(device):
        model = llama(config)
    weights = list(model.parameters())
    groups = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": train["weight_decay"]},
        {"params": [w for w in weights if w.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, train["learning_rate"], betas=(0.9, 0.95), fused=True)

    @torch.compile
    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, config["precision"]["name"] == "bf16"):
            logits = model(input_ids=tokens[:, :-1]).logits.float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = loss_of(tokens)
        loss.backward()
        if train["clip_norm"]:
            torch.nn.utils.clip_grad_norm_(weights, train["clip_norm"], foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def mean_seconds(steps: int) -> float:
        shape = (steps, train["batch_per_device"], train["seq_len"] + 1)
        batches = torch.randint(config["model"]["vocab"], shape, device=device)
        start = time.perf_counter()
        losses = [step(tokens) for tokens in batches]
        if not losses[-1].isfinite():  # also waits for the device
            sys.exit("the peer's loss is not finite")
        return (time.perf_counter() - start) / steps

    mean_seconds(1 + bench["warmup"])
    result = {
        "step_seconds": mean_seconds(bench["steps"]),
        "parameters": sum(w.numel() for w in weights),
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
