"""Runs the named benchmarks, or all of them, each in its own process.

python -m benchmarks [name ...]
"""

import subprocess
import sys
from pathlib import Path

SHARED = {"__init__", "__main__", "common", "photos", "planted", "rivals"}
SIMULATED = {"gpu_verdicts"}

known = sorted({path.stem for path in Path(__file__).parent.glob("*.py")} - SHARED)
if unknown := set(sys.argv[1:]) - set(known):
    sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(known)}")
failed = []
for name in sys.argv[1:] or known:
    print(f"\n== {name}", flush=True)
    card = ["-m", "tests.simcuda"] if name in SIMULATED else []
    if subprocess.run([sys.executable, *card, "-m", f"benchmarks.{name}"]).returncode:
        failed.append(name)
sys.exit(f"\nMissed a target or failed: {', '.join(failed)}" if failed else 0)
