"""Regenerates the protobuf modules; with --check, fails if the committed ones are stale.

The generator is old on purpose: a newer one's output demands a newer protobuf and grpcio than
users' TensorFlow or Ray may allow. It conflicts with the development tools, so `./run protos`
gives it an environment of its own.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def generate(folder: Path) -> dict[str, bytes]:
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Ifeedline/protos=protos"]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for name, outputs in (
        ("dispatcher", ["python", "mypy", "grpc_python"]),
        ("executor", ["python", "mypy"]),
        ("usage", ["python", "mypy"]),
    ):
        flags = [f"--{output}_out={'quiet:' * (output == 'mypy')}{folder}" for output in outputs]
        command = [*protoc, *flags, f"feedline/protos/{name}.proto"]
        subprocess.run(command, cwd=ROOT, env={**os.environ, "PATH": path}, check=True)
    return {file.name: file.read_bytes() for file in (folder / "feedline/protos").iterdir()}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        generated = generate(Path(folder))
    for name, content in generated.items():
        target = ROOT / "protos" / name
        if "--check" not in sys.argv:
            target.write_bytes(content)
        elif not target.exists() or target.read_bytes() != content:
            sys.exit(f"protos/{name} is stale: run ./run protos")


if __name__ == "__main__":
    main()
