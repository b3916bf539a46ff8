"""Length buckets across ranks: in each step every rank has a batch of one length, so none waits.

    torchrun --nproc-per-node 2 examples/length_buckets.py 'sentences/*.txt'

It learns to predict the next byte of each line. The last steps, which take what is left over in
the buckets, have smaller batches.
"""

import argparse

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import feedline as fl
import feedline.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pattern")
args = parser.parse_args()

dist.init_process_group("gloo")
batches = (
    fl.Dataset.from_text(args.pattern, shuffle=True)
    .map(lambda line: np.array(list(line.encode()[:256]), np.int64))
    .filter(lambda tokens: len(tokens) > 1)
    .bucket_by_sequence_length(
        len,
        bucket_boundaries=[17, 65, 257],
        bucket_batch_sizes=[64, 16, 4, 1],  # About as many tokens in each batch.
        batches_per_step=dist.get_world_size(),
        pad_to_boundary=True,
    )
)
loader = feedline.torch.distribute(batches, job_name="buckets", last_step="drop")

model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Embedding(256, 32), nn.Linear(32, 256))
)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for step, tokens in enumerate(loader):
    optimizer.zero_grad()
    logits = model(tokens[:, :-1]).transpose(1, 2)
    loss = nn.functional.cross_entropy(logits, tokens[:, 1:], ignore_index=0)
    loss.backward()
    optimizer.step()

    shapes = [None] * dist.get_world_size()
    dist.all_gather_object(shapes, tuple(tokens.shape))
    if dist.get_rank() == 0:
        print(f"step {step}: shapes {shapes}, loss {loss:.3f}")

dist.destroy_process_group()
