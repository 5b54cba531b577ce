"""Time and peak memory of `reap-hub data` on very long rows, and on very many sources.

python -m benchmarks.data
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import REAP_HUB, measure

BUILD = "import sys; from tests import zoo; zoo.build('qwen3_moe', sys.argv[1])"


def main() -> None:
    generator = random.Random(0)

    def prose(length: int) -> str:
        return "".join(generator.choices("etaoinshrdlu   ", k=length))

    def write(path: Path, count: int, text: str) -> Path:
        with path.open("w") as file:
            file.writelines(json.dumps({"text": f"{n} {text}"}) + "\n" for n in range(count))
        return path

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, "-c", BUILD, folder / "model"], check=True)
        parts = [write(folder / f"{n}.jsonl", 400, prose(100)) for n in range(1000)]
        books = write(folder / "books.jsonl", 1000, "\u2019" + prose(1_000_000))
        cases = {"1 source": parts[:1], "250 sources": parts[:250], "1,000 sources": parts}
        for case, files in (cases | {"1,000 rows of 1 MB": [books]}).items():
            options = [f"--calibration={file}" for file in files]
            print(f"{case:<20}{measure(*REAP_HUB, 'data', folder / 'model', *options)}", flush=True)


if __name__ == "__main__":
    main()
