"""The versions that `feedline doctor` compares between a trainer's environment and the workers'."""

import contextlib

# Not all that are installed: a thousand workers each send these, and every status carries them.
COMPARED = (
    *("feedline", "cloudpickle", "numpy", "fsspec", "s3fs", "gcsfs", "zstandard"),
    *("pyarrow", "pandas", "polars", "h5py", "scipy", "scikit-learn", "numba"),
    *("torch", "torchvision", "torchaudio", "jax", "tensorflow", "ml_dtypes"),
    *("pillow", "simplejpeg", "opencv-python", "opencv-python-headless", "albumentations", "timm"),
    *("av", "librosa", "soundfile", "datasets", "transformers", "tokenizers"),
    *("sentencepiece", "tiktoken"),
)


def installed() -> dict[str, str]:
    from importlib import metadata  # Slow to import, so it waits until the executors are starting.

    versions = {}
    for name in COMPARED:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return {name: version for name, version in versions.items() if version}
