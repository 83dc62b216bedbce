"""Install this checkout into .venv, with the Python version that .python-version names.

Any Python 3.9 or later can run this script. It uses uv, which it installs into .uv if there is none on the path.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parent
SCRIPTS_DIRECTORY_NAME = "Scripts" if os.name == "nt" else "bin"
# Running an ONNX export needs none of these. silero-vad requires torch, but buzzasr uses only its ONNX file.
TRAINING_PACKAGES = ("torch", "transformers", "peft", "onnx", "pyarrow", "openpyxl", "hf-xet")
# 85 MB that buzzasr never reads.
UNUSED_FILES = (
    # The C library. The Python module has its own copy.
    "**/onnxruntime/capi/libonnxruntime.so.*",
    "**/pycountry/locales/**/*.mo",
    # Optional accelerators for editing fonts. buzzasr uses only the Unicode tables.
    "**/fontTools/**/*.so",
    "**/fontTools/**/*.c",
    "**/silero_vad/data/silero_vad.*",
)


def run_command(*arguments: object) -> None:
    command = [str(argument) for argument in arguments]
    if subprocess.run(command, cwd=PROJECT_DIRECTORY, check=False).returncode:
        sys.exit(f"error: `{' '.join(command)}` failed. docs/installation.md lists the requirements.")


def find_uv() -> str:
    """Return the path of uv, after installing it if necessary."""
    scripts_directory = PROJECT_DIRECTORY / ".uv" / SCRIPTS_DIRECTORY_NAME
    existing_path = shutil.which("uv") or shutil.which("uv", path=scripts_directory)
    if existing_path:
        return existing_path
    run_command(sys.executable, "-m", "venv", scripts_directory.parent)
    run_command(scripts_directory / "python", "-m", "pip", "install", "--quiet", "uv")
    return str(scripts_directory / "uv")


def install_without_torch(uv: str, environment_directory: Path, requirement: str) -> None:
    run_command(uv, "venv", "--quiet", "--clear", environment_directory)
    with tempfile.TemporaryDirectory() as temporary_directory:
        excludes_path = Path(temporary_directory, "excludes.txt")
        excludes_path.write_text("\n".join(TRAINING_PACKAGES))
        options = ["--python", environment_directory, "--excludes", excludes_path]
        run_command(uv, "pip", "install", *options, "--editable", requirement)
    for pattern in UNUSED_FILES:
        for path in list(environment_directory.glob(pattern)):
            path.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", help="any of export, report, serve, sweep and dev")
    torch_options = parser.add_mutually_exclusive_group()
    torch_options.add_argument("--without-torch", action="store_true", help="only run ONNX exports; replaces .venv")
    torch_options.add_argument(
        "--torch-backend", help="a build from PyTorch's index: cpu, auto, or a CUDA version (cu132)"
    )
    arguments = parser.parse_args()

    uv = find_uv()
    environment_directory = PROJECT_DIRECTORY / ".venv"
    requirement = f".[{','.join(arguments.extras)}]" if arguments.extras else "."
    if arguments.without_torch:
        install_without_torch(uv, environment_directory, requirement)
        return
    python_version = (PROJECT_DIRECTORY / ".python-version").read_text().strip()
    configuration_path = environment_directory / "pyvenv.cfg"
    if not configuration_path.is_file() or f" = {python_version}" not in configuration_path.read_text():
        run_command(uv, "venv", "--quiet", "--clear", "--seed", environment_directory)
    options = ["--torch-backend", arguments.torch_backend] if arguments.torch_backend else []
    run_command(uv, "pip", "install", "--python", environment_directory, *options, "--editable", requirement)


if __name__ == "__main__":
    main()
