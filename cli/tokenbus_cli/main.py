"""The `tokenbus` command: its subcommands, and how it reports an error."""

import os
import sys
from functools import partial
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter
from cyclopts.config import Env
from pydantic import ValidationError

from tokenbus import TokenbusError
from tokenbus_cli.commands import operator, services
from tokenbus_cli.flags import flag_name
from tokenbus_common.errors import FatalError

ENV_PREFIX = "TOKENBUS_"
EXIT_BAD_FLAGS = 2

app = App(
    name="tokenbus",
    help="An LLM inference server made of small processes on a ZeroMQ bus.",
    version=partial(version, "tokenbus"),
    config=Env(ENV_PREFIX, command=False),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)

app.command(services.serve, sort_key=0)
app.command(operator.chat, sort_key=1)
app.command(operator.status, sort_key=2)
# These are registered by name, so that no other command pays for their imports.
app.command("tokenbus_cli.batch.command:run_batch", name="run-batch", sort_key=3, help="Run a file of requests.")
app.command("tokenbus_cli.bench.command:bench", sort_key=3, help="Measure running servers, and compare them.")
app.command("tokenbus_cli.commands.check:check", sort_key=3, help="Validate a config file.")
app.command(operator.reset_cache, sort_key=4)
app.command(operator.profile, sort_key=5)
app.command("tokenbus_cli.commands.replay:replay", sort_key=5, help="Run a record from --record again.")
app.command(operator.keygen, sort_key=6)
for service in (services.scheduler, services.gateway, services.tokenizer, services.detokenizer, services.worker):
    app.command(service, group="Single services")


def main() -> None:
    _clean_variables()
    _drop_accidental_variables()
    try:
        app(sys.argv[1:], exit_on_error=False, print_error=False)
    except (CycloptsError, ValidationError) as error:
        print(f"tokenbus: {_describe_flag_error(error)}", file=sys.stderr)
        sys.exit(EXIT_BAD_FLAGS)
    except (FatalError, TokenbusError) as error:
        sys.exit(f"tokenbus: {error}")


def _clean_variables() -> None:
    """An env file from Windows leaves a carriage return after each value, and a byte-order mark before a name."""
    for name, value in list(os.environ.items()):
        clean_name = name.removeprefix("\ufeff")
        if clean_name.startswith(ENV_PREFIX):
            del os.environ[name]
            os.environ[clean_name] = value.strip()


def _drop_accidental_variables() -> None:
    """Compose passes an unset variable as an empty one, and Kubernetes sets NAME_PORT=tcp://... for each Service."""
    for name, value in list(os.environ.items()):
        if not name.startswith(ENV_PREFIX):
            continue
        is_from_kubernetes = name.endswith("_PORT") and "://" in value
        if not value or is_from_kubernetes:
            del os.environ[name]


def _describe_flag_error(error: Exception) -> str:
    validation_error = error if isinstance(error, ValidationError) else error.__cause__
    if not isinstance(validation_error, ValidationError):
        return str(error)
    problem = validation_error.errors()[0]
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:  # a check that spans several flags names them itself
        return message
    flag = flag_name(str(problem["loc"][0]))
    return f"{flag} {problem['input']}: {message}"
