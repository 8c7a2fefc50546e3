"""Set up `.venv` in this checkout if need be, then run the demo or the tests in it.

This uses the standard library alone: it runs before anything is installed.
"""

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")
PYTHON = PROGRAMS / ("python.exe" if os.name == "nt" else "python")
CPU_WHEELS = "https://download.pytorch.org/whl/cpu"
OLDEST_PYTHON = (3, 11)


def step(command: list[object], failure: str) -> None:
    if subprocess.run([str(word) for word in command], cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit(f"Error: {failure}")


def install(*, tools: bool, cpu: bool) -> None:
    """Install Sluice, unless that was done since `pyproject.toml` last changed."""
    state = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + os.fsencode(ROOT)).hexdigest()
    stamps = [ENVIRONMENT / f"installed-{state[:16]}{suffix}" for suffix in ("", "-dev")[: 1 + tools]]
    if PYTHON.exists() and all(stamp.exists() for stamp in stamps):
        return
    print(f"Installing Sluice in {ENVIRONMENT}. This takes a few minutes, once.", file=sys.stderr)
    step(
        [sys.executable, "-m", "venv", ENVIRONMENT],
        "no environment could be made. On Debian and Ubuntu, install python3-venv.",
    )
    pip = [PYTHON, "-m", "pip", "install", "--disable-pip-version-check"]
    failure = "pip failed; its message is above. Running this again goes on from there."
    if cpu:
        step([*pip, "--index-url", CPU_WHEELS, "torch", "torchvision"], failure)
    step([*pip, "--editable", ".[dev]" if tools else "."], failure)
    for stamp in stamps:
        stamp.touch()


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Set up .venv if need be, then run the demo or the tests.",
        epilog="Other arguments go to `sluice demo` or to pytest.",
        allow_abbrev=False,
    )
    parser.add_argument("task", choices=["demo", "test", "install"], help="`install` adds the test tools too")
    parser.add_argument(
        "--cpu", action="store_true", help="on Linux, take the much smaller torch without CUDA"
    )
    options, rest = parser.parse_known_args()
    if options.task == "install" and rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"Error: Sluice needs Python 3.11 or later, and this is {sys.version.split()[0]}.")

    install(tools=options.task != "demo", cpu=options.cpu)
    environment = {**os.environ, "PATH": os.pathsep.join([str(PROGRAMS), *os.get_exec_path()])}
    if options.task == "demo":
        return subprocess.run([PYTHON, "-m", "sluice", "demo", *rest], env=environment).returncode
    if options.task == "test":
        # The tests' images are tiny, so two processes of one thread beat one process of many.
        environment.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
        pytest = [str(PYTHON), "-m", "pytest", "--numprocesses=2", "--dist=loadfile", *rest]
        return subprocess.run(pytest, cwd=ROOT, env=environment).returncode
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
