"""Train a small transformer on the bytes of a text, with one client per rank and few synchronizations.

    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/transformer.py --checkpoint runs/text

The same command continues after a crash, and plain `python` runs a single client. The default text is the
language reference that comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import fedpoint as fp

CONTEXT, BATCH = 64, 4
METHOD = fp.DiLoCo(lr=3e-3, local_steps=50, outer=fp.Nesterov(lr=0.9, momentum=0.3))


class LanguageModel(nn.Module):
    def __init__(self, width: int = 128, layers: int = 4) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each next byte."""
        hidden = self.tokens(windows[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, windows.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), windows[:, 1:].flatten())


def read_windows(path: Path | None) -> tuple[Tensor, Tensor]:
    """Pieces of the text for training, and others from all over it for validation."""
    text = path.read_bytes() if path else "".join(topics.values()).encode()
    if len(text) < 100 * CONTEXT:
        raise SystemExit(f"{path} is too short: give a text of at least {100 * CONTEXT} bytes.")
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT + 1)
    held_out = torch.arange(len(windows)) % max(10, len(windows) // 32) == 0
    return windows[~held_out], windows[held_out]


def draw_batch(windows: Tensor, generator: torch.Generator) -> Tensor:
    return windows[torch.randint(len(windows), (BATCH,), generator=generator)].long()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="a text file")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--checkpoint", type=Path, default="runs/transformer", help="a folder")
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", torch.distributed.get_node_local_rank(fallback_rank=0))
        torch.cuda.set_device(device)
    torch.manual_seed(0)
    model = LanguageModel(options.width).to(device)
    opt = fp.LocalOptimizer(model, METHOD)
    training, validation = read_windows(options.text)
    own, generator = training.chunk(opt.ranks)[opt.rank], torch.Generator().manual_seed(opt.rank)
    checkpoint = opt.checkpoint(options.checkpoint, generator=generator)

    for step in range(opt.steps + 1, options.steps + 1):
        loss = model(draw_batch(own, generator).to(device))
        loss.backward()
        opt.step()
        opt.zero_grad()
        if step % options.save_every == 0:
            checkpoint.save()
            if opt.rank == 0:
                print(f"step {step}: batch loss {loss.item():.3f}, saved", flush=True)
    opt.finish()
    checkpoint.save()
    if opt.rank == 0:
        with torch.no_grad():
            print(f"validation loss {model(validation.long().to(device)).item():.6f}")


if __name__ == "__main__":
    main()
