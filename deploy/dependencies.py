"""Print tokenbus's dependencies, less some. pip cannot install a distribution without one of them."""

import argparse
import re
import tomllib
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--without", nargs="*", default=[])
left_out = parser.parse_args().without
for requirement in tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]:
    if re.split(r"[^\w-]", requirement)[0] not in left_out:
        print(requirement)
