"""Installs the package as a user would, outside the checkout, and runs the README's example.

Once from a wheel of the working tree, and once from the git URL of the last commit.
"""

import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)[1]
INSTALLED = """
import pathlib, sys, trl_modules
package = pathlib.Path(trl_modules.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([str(part) for part in command], cwd=cwd, env=environment, check=True)


def check(requirement):
    with tempfile.TemporaryDirectory() as folder:
        venv.create(Path(folder, "env"), with_pip=True)
        python = Path(folder, "env", "bin", "python")
        for package in ("torch==2.13.0", requirement):
            run(python, "-m", "pip", "install", "--quiet", package, cwd=folder)
        run(python, "-c", INSTALLED + EXAMPLE, cwd=folder)
    print(f"The README's example runs from {requirement}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as dist:
        run(sys.executable, "-m", "build", "--outdir", dist, ROOT, cwd=dist)
        check(next(Path(dist).glob("*.whl")))
    check(f"git+{ROOT.as_uri()}")
