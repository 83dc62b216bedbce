"""Run examples in the working directory. Training is cut to a few steps, and a server takes a free loopback port."""

import ast
import contextlib
import json
import queue
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from unittest.mock import patch
from urllib.request import urlopen

import uvicorn
from docs.examples import split_words

import buzzasr
from buzzasr.cli.main import main

SHELL_OPERATORS = {"|", "||", "&&", "&", ";", "<", ">", ">>"}

_SHELL_PROGRAMS = {"buzzasr", "cat", "curl"}
_DOCUMENTED_SERVER_URL = re.compile(r"http://(127\.0\.0\.1|localhost):8000")
_TIMEOUT_SECONDS = 300
_SHORT_TRAINING = {"max_steps": 2, "dev_utterances": 1, "packed_share": 0, "padded_share": 0}


def limit_workloads(monkeypatch, base_directory):
    """Wrap the public functions that train or serve. The commands call them too."""

    def override_keywords(name, **overrides):
        function = getattr(buzzasr, name)

        def call_with_overrides(*arguments, **keywords):
            if name not in ("serve", "review"):
                keywords["base"] = keywords.get("base") or base_directory
                keywords["settings"] = dict(keywords.get("settings") or {}) | _SHORT_TRAINING
            return function(*arguments, **keywords | overrides)

        monkeypatch.setitem(vars(buzzasr), name, call_with_overrides)

    override_keywords("train")
    override_keywords("tune", trials=1)
    override_keywords("sweep", languages=["am"], seeds=[42])
    override_keywords("serve", host="127.0.0.1", port=0, identifier=base_directory)
    override_keywords("review", host="127.0.0.1", port=0)


def run_command(command, stand_ins):
    words = split_words(command)
    for previous_word, word in pairwise(words):
        if previous_word not in ("--out", ">"):
            # curl names a file as `field=@path`.
            stand_ins.create(word.rpartition("=@")[2])
    if words[0] != "buzzasr" or SHELL_OPERATORS.intersection(words):
        _run_in_shell(command, stand_ins)
    elif words[1] == "serve":
        with _start_server(words[1:]) as url, urlopen(f"{url}/v1/models") as response:
            assert json.load(response)["data"]
    elif words[1] == "review":
        with _start_server(words[1:]) as url, urlopen(f"{url}/review/status") as response:
            assert json.load(response)["recording_count"]
    else:
        _call_main(words[1:])


def run_python(source, location, stand_ins):
    nodes = list(ast.walk(ast.parse(source)))
    output_nodes = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "out"]
    strings = [node for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    output_names = {node.value for node in strings if node in output_nodes}
    for node in strings:
        if node.value not in output_names:
            stand_ins.create(node.value)
    with _connect_to_server(source, stand_ins) as connected_source:
        exec(compile(connected_source, location, "exec"), {"__name__": "__main__"})


def _call_main(arguments):
    try:
        main(arguments)
    except SystemExit as error:
        if error.code:
            raise AssertionError(f"`buzzasr {shlex.join(arguments)}` failed: {error.code}") from error


def _run_in_shell(command, stand_ins):
    words = ["|", *split_words(command)]
    programs = {word for previous_word, word in pairwise(words) if previous_word in ("|", "||", "&&", "&", ";")}
    assert programs <= _SHELL_PROGRAMS, f"The tests do not run `{command}`. Add it to UNRUNNABLE_COMMANDS."
    assert "curl" not in programs or _DOCUMENTED_SERVER_URL.search(command), f"`{command}` calls another server."
    functions = f"""
        buzzasr() {{ {shlex.quote(sys.executable)} -m buzzasr "$@"; }}
        curl() {{ command curl --fail-with-body --noproxy '*' "$@"; }}
    """
    with _connect_to_server(command, stand_ins) as connected_command:
        script = functions + connected_command
        subprocess.run(["bash", "-o", "pipefail", "-c", script], check=True, timeout=_TIMEOUT_SECONDS)


@contextlib.contextmanager
def _connect_to_server(source, stand_ins):
    """If `source` calls the documented server, serve runs/am and yield `source` with that server's URL."""
    assert "://" not in _DOCUMENTED_SERVER_URL.sub("", source), "An example may call only the documented server."
    if not _DOCUMENTED_SERVER_URL.search(source):
        yield source
        return
    stand_ins.create("runs/am")
    with _start_server(["serve", "runs/am"]) as url:
        yield _DOCUMENTED_SERVER_URL.sub(url, source)


@contextlib.contextmanager
def _start_server(arguments):
    """Run a `serve` or `review` command in a thread, and yield its URL."""
    started_servers = queue.Queue()
    main_loop = uvicorn.Server.main_loop

    async def report_and_run_main_loop(server):
        started_servers.put(server)
        await main_loop(server)

    with patch.object(uvicorn.Server, "main_loop", report_and_run_main_loop), ThreadPoolExecutor(1) as pool:
        command = pool.submit(_call_main, arguments)
        command.add_done_callback(lambda _: started_servers.put(None))
        server = started_servers.get(timeout=_TIMEOUT_SECONDS)
        if server is None:
            command.result()
        try:
            host, port = server.servers[0].sockets[0].getsockname()
            yield f"http://{host}:{port}"
        finally:
            server.should_exit = True
        command.result()
