"""Language-model pretraining on a weighted mix of JSON Lines and Parquet, packed into rows.

    torchrun --nproc-per-node 2 examples/pretrain.py 'web/*.jsonl' 'books/*.parquet' run.pt

Each record has a "text". Run it again, with any number of ranks that divides --batches-per-step,
and it goes on from run.pt with the same batches in each step.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from torch import nn

import feedline as fl
import feedline.torch

VOCABULARY, END_OF_TEXT, WIDTH = 50257, 50256, 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("jsonl")
parser.add_argument("parquet")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--save-every", type=int, default=100)
parser.add_argument("--length", type=int, default=128)
parser.add_argument("--batches-per-step", type=int, default=8)
args = parser.parse_args()

tokenizer = fl.per_process(lambda: Tokenizer.from_pretrained("openai-community/gpt2"))
web = fl.Dataset.from_jsonl(args.jsonl, shuffle=True)
books = fl.Dataset.from_parquet(args.parquet, columns=["text"], shuffle=True)
batches = (
    fl.Dataset.sample_from_datasets([web.repeat(), books.repeat()], weights=[0.7, 0.3])
    .shuffle(256)
    .map(lambda record: [*tokenizer().encode(record["text"]).ids, END_OF_TEXT])
    .pack(args.length)
    .batch(4)
)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(args.length, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 1, 4 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        tokens, segments = batch["tokens"].long(), batch["segment_ids"]
        # A token sees, and predicts, only tokens of its own document.
        visible = (segments[:, :, None] == segments[:, None, :]).tril()
        hidden = self.layer(self.tokens(tokens) + self.positions(batch["positions"]), ~visible)
        scored = segments[:, :-1] == segments[:, 1:]
        return nn.functional.cross_entropy(self.head(hidden[:, :-1][scored]), tokens[:, 1:][scored])


dist.init_process_group("gloo")
share, left_over = divmod(args.batches_per_step, dist.get_world_size())
if left_over:
    parser.error("The number of ranks must divide --batches-per-step.")
torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = feedline.torch.distribute(batches, job_name=args.checkpoint.stem)

parts, done = {"model": model, "optimizer": optimizer, "loader": loader}, 0
if args.checkpoint.exists():
    saved = torch.load(args.checkpoint)
    done = saved["step"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])

iterator = iter(loader)
for step in range(done + 1, args.steps + 1):
    optimizer.zero_grad()
    total = torch.zeros(())
    for _ in range(share):
        loss = model(next(iterator))
        (loss / share).backward()
        total += loss.detach() / args.batches_per_step
    optimizer.step()
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print(f"step {step}: loss {total:.5f}")
        if step % args.save_every == 0:  # One rank's state restores every rank.
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**saved, "step": step}, args.checkpoint.with_suffix(".partial"))
            args.checkpoint.with_suffix(".partial").replace(args.checkpoint)

dist.destroy_process_group()
