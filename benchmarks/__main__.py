"""Measure the figures of docs/benchmarks.md, and write each section's into that page.

Every finished measurement is cached, so the same command resumes where it stopped. Run it on an otherwise
idle machine.
"""

import argparse
import importlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import ROOT, Bench, Unavailable

PAGE = ROOT / "docs" / "benchmarks.md"
BLOCK = r"(<!-- figures: ({}) -->\n).*?(<!-- end -->)"
# The timed runs come first, as the other sections use them again.
FIRST = ("physics", "speed")

sections = [name for _, name, _ in re.findall(BLOCK.format(r"\w+"), PAGE.read_text("utf-8"), re.DOTALL)]
parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}; by default all")
parser.add_argument("--peer", help="a Python with OmniSafe, Safety-Gymnasium and Stable-Baselines3")
parser.add_argument("--sbx", help="a Python with sbx-rl")
parser.add_argument("--rejax", help="a Python with Rejax")
parser.add_argument("--qvbs", help="a directory with the .prism files of the QVBS, at any depth")
parser.add_argument("--folder", type=Path, default=ROOT / ".benchmarks", help="where measurements are cached")
parser.add_argument("--skip", help="leave unmeasured the runs whose names match this regular expression")
parser.add_argument("--fresh", action="store_true", help="first delete every cached measurement")
arguments = parser.parse_args()
for name in set(arguments.sections) - set(sections):
    parser.error(f"there is no section {name!r}")
if arguments.fresh:
    for subdirectory in ("results", "runs"):
        shutil.rmtree(arguments.folder / subdirectory, ignore_errors=True)
for name in ("peer", "sbx", "rejax", "qvbs", "folder"):
    if value := getattr(arguments, name):
        os.environ[f"BENCHMARK_{name.upper()}"] = os.path.abspath(value)

failed_sections = []
for name in sorted(arguments.sections or sections, key=lambda name: name not in FIRST):
    bench = Bench(arguments.skip)
    try:
        figures = importlib.import_module(f"benchmarks.{name}").figures(bench)
    except Unavailable as reason:
        print(f"{name}: left as it is, as it needs {reason}")
        continue
    except subprocess.CalledProcessError:  # the job has printed its traceback
        failed_sections.append(name)
        continue
    block = f"{figures}\n\n<sub>Measured on {'; '.join(sorted(bench.machines))}.</sub>\n"
    print(f"\n{name}\n\n{block}", flush=True)
    page = re.split(BLOCK.format(name), PAGE.read_text("utf-8"), flags=re.DOTALL)
    PAGE.write_text(page[0] + page[1] + block + page[3] + page[4], "utf-8")
if failed_sections:
    sys.exit(f"These sections failed, and are left as they are: {', '.join(failed_sections)}")
