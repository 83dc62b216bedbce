"""Store an ONNX export of the current format in tests/golden/files, with its transcripts. Run it once for a format."""

import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from golden.archives import INPUTS, extract_archive, get_archive_path, write_archive

import buzzasr
from buzzasr.storage.onnx_export import ONNX_FORMAT
from buzzasr.utils.io import write_json

SOURCE_COMMIT = "e1ac52d"

if __name__ == "__main__":
    name = f"onnx-{ONNX_FORMAT}"
    if get_archive_path(name).exists():
        sys.exit(f"{get_archive_path(name)} exists. It represents users' files, so it is never replaced.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory).resolve()
        extract_archive(INPUTS, root)
        extract_archive(SOURCE_COMMIT, root)
        export_directory = root / "onnx" / "export"
        buzzasr.export(root / "stored/finished", to="onnx", out=export_directory, quantisation="float32")
        results = buzzasr.transcribe(export_directory, sorted(root.glob("corpus/train-*.opus")))
        write_json(root / "onnx/transcripts.json", {Path(result.file).name: result.text for result in results})
        write_archive(name, root, root / "onnx")
