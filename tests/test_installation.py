"""A plain install, which has the latest PyAV and no extra, works outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from helpers import read_demo_clips, write_wav
from onnx_helpers import write_joint_model

import buzzasr

PROJECT_DIRECTORY = Path(__file__).parents[1]
README_TEST_COMMAND = "python3 install.py dev && .venv/bin/pytest"


@pytest.fixture(scope="module")
def run_command(tmp_path_factory):
    """Return a function that runs a command beside a new virtual environment, `env`, and returns its output."""
    directory = tmp_path_factory.mktemp("install")
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}

    def run(*arguments):
        result = subprocess.run(
            list(map(str, arguments)), cwd=directory, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, "env")
    return run


@pytest.mark.slow
@pytest.mark.xdist_group("installation")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_plain_install_trains_and_transcribes(run_command, random_model_directory, corpus, tmp_path, source):
    uv = [sys.executable, "-m", "uv"]
    if source == "wheel":
        run_command(*uv, "build", "--wheel", "--out-dir", tmp_path, PROJECT_DIRECTORY)
        [requirement] = tmp_path.glob("*.whl")
    elif (PROJECT_DIRECTORY / ".git").exists():
        requirement = f"git+{PROJECT_DIRECTORY.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    run_command(*uv, "pip", "install", "--python", "env", "--reinstall-package", "buzzasr", requirement)
    assert int(run_command("env/bin/python", "-c", "import av; print(av.__version__)").split(".")[0]) >= 19

    settings = ["--set", "max_steps=2", "dev_utterances=1"]
    run_command(
        "env/bin/buzzasr",
        "train",
        corpus,
        "-l",
        "ka",
        "--base",
        random_model_directory,
        "--out",
        tmp_path / "run",
        *settings,
    )
    clip = write_wav(tmp_path / "clip.wav", read_demo_clips("test", 1)[0])
    result = json.loads(run_command("env/bin/buzzasr", "transcribe", tmp_path / "run", clip, "--format", "jsonl"))
    assert result["segments"]


@pytest.mark.slow
def test_an_install_without_torch_is_small_and_runs_an_onnx_export(random_model_directory, corpus, tmp_path):
    source_directory = write_joint_model(random_model_directory, tmp_path / "source")
    model = buzzasr.export(source_directory, to="onnx", out=tmp_path / "onnx").path
    clone = tmp_path / "clone"
    shutil.copytree(PROJECT_DIRECTORY / "src", clone / "src")
    for name in ("install.py", "pyproject.toml", ".python-version", "README.md", "LICENSE"):
        shutil.copy(PROJECT_DIRECTORY / name, clone)
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    environment["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    options = {"env": environment, "cwd": tmp_path, "encoding": "utf-8"}
    subprocess.run([sys.executable, clone / "install.py", "--without-torch", "serve"], check=True, **options)
    assert not list((clone / ".venv").rglob("torch-*"))

    command = clone / ".venv" / "bin" / "buzzasr"
    clip = write_wav(tmp_path / "clip.wav", read_demo_clips("test", 1)[0])
    expected = buzzasr.transcribe(model, clip)[0].text
    assert subprocess.check_output([command, "transcribe", model, clip], **options).strip() == expected != ""
    assert "CER" in subprocess.check_output([command, "evaluate", model, corpus], **options)
    with subprocess.Popen([command, "serve", model, "--port", "0"], stderr=subprocess.PIPE, **options) as server:
        try:
            url = re.search(r"http://\S+", server.stderr.readline())[0]
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
            assert client.audio.transcriptions.create(model="whisper-1", file=clip).text == expected
        finally:
            server.terminate()
    for arguments in (["transcribe", source_directory, clip], ["demo"]):
        assert "without --without-torch" in subprocess.run([command, *arguments], capture_output=True, **options).stderr
    sizes = [path.lstat().st_size for path in (clone / ".venv").rglob("*") if not path.is_dir()]
    assert sum(sizes) < 300e6


@pytest.mark.parametrize("name", ["README.md", ".ci/run"])
def test_continuous_integration_runs_the_readmes_test_command(name):
    assert README_TEST_COMMAND in (PROJECT_DIRECTORY / name).read_text("utf-8")
