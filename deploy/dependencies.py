"""Print tokenbus's dependencies, less some. pip cannot install a distribution without one of them."""

import argparse
import re
import tomllib
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--without", nargs="*", default=[])
parser.add_argument("--extra", help="a group of optional dependencies to add")
arguments = parser.parse_args()
project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extra = project["optional-dependencies"][arguments.extra] if arguments.extra else []
for requirement in project["dependencies"] + extra:
    if re.split(r"[^\w-]", requirement)[0] not in arguments.without:
        print(requirement)
