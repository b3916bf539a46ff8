"""One rank of a job that several trainers share. It needs no framework and no data.

    export FEEDLINE_ADDRESS=dispatcher:5050
    python examples/shared_job.py --rank 0 --ranks 2 &
    python examples/shared_job.py --rank 1 --ranks 2

Together the ranks read every clip once in each epoch. With few workers they wait for data.
"""

import argparse
import time

import numpy as np

import feedline as fl

CLIPS = 512
SAMPLE_RATE = 16_000
STEP_SECONDS = 0.02


def synthesize(number: int, rng: np.random.Generator) -> dict:
    """Two seconds of a tone in noise."""
    seconds = np.arange(2 * SAMPLE_RATE) / SAMPLE_RATE
    sound = np.sin(2 * np.pi * (200 + number) * seconds) + rng.normal(0, 0.3, seconds.shape)
    return {"number": number, "sound": sound}


def spectrogram(clip: dict) -> dict:
    frames = np.lib.stride_tricks.sliding_window_view(clip["sound"], 512)[::128]
    bins = np.abs(np.fft.rfft(frames * np.hanning(512)))[:, :64]
    return {"number": clip["number"], "spectrogram": np.log1p(bins).astype(np.float32)}


def main() -> None:
    parser = argparse.ArgumentParser(description="One rank of a shared job.")
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=1000)
    args = parser.parse_args()

    dataset = fl.Dataset.range(CLIPS).shuffle().random_map(synthesize).map(spectrogram).batch(16)
    with dataset.distribute(
        job_name="tones", consumer_index=args.rank, num_consumers=args.ranks, last_step="drop"
    ) as loader:
        for epoch in range(args.epochs):
            began, numbers = time.monotonic(), []
            for batch in loader:
                numbers += batch["number"].tolist()
                time.sleep(STEP_SECONDS)  # Where an accelerator would take its step.
            rate = len(numbers) / (time.monotonic() - began)
            print(
                f"rank {args.rank}, epoch {epoch}: {len(numbers)} clips whose numbers add up to "
                f"{sum(numbers)}, at {rate:.0f} a second",
                flush=True,
            )


if __name__ == "__main__":
    main()
