"""From flags and a config file to the settings of every model and tenant."""

import pytest

from tokenbus_cli.fleet.reader import CommandLine, read_config
from tokenbus_cli.fleet.tables import MAX_FILE_BYTES
from tokenbus_cli.main import app
from tokenbus_common.bus.keys import generate_keys
from tokenbus_common.errors import FatalError
from tokenbus_common.model.adapter_files import parse_adapters

CHAT = '[models.chat]\nmodel = "org/chat"\n'
EMBED = '[models.embed]\nmodel = "org/embed"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, *models, only=(), **flags):
        file = tmp_path / "tokenbus.toml"
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_config(CommandLine(flags, models, config_file=file, only=only, private_bus="ipc:///tmp/private"))

    return read


def test_a_table_wins_over_a_flag_and_a_flag_over_the_top_of_the_file(read):
    text = f"threads = 1\nkv-cache-tokens = 100\nport = 9\n{CHAT}kv-cache-tokens = 300\n{EMBED}"
    config = read(text, "org/first", kv_cache_tokens=200, served_model_name="first")
    assert [model.name for model in config.models] == ["first", "chat", "embed"]
    assert [model.settings.served_model_name for model in config.models] == ["first", "chat", "embed"]
    assert [model.worker.kv_cache_tokens for model in config.models] == [200, 300, 200]
    assert {model.worker.threads for model in config.models} == {1}
    assert ["kv_cache_tokens" in model.inherited_fields for model in config.models] == [True, False, True]
    assert config.gateway.port == 9


def test_prefill_workers_for_all_models_make_the_phase_an_inherited_setting(read):
    config = read(f"workers = 2\nprefill-workers = 1\n{CHAT}prefill-workers = 1\n{EMBED}")
    assert ["phase" in model.inherited_fields for model in config.models] == [False, True]


def test_paths_start_at_the_file_and_keys_come_from_both_places(read, tmp_path):
    (tmp_path / "local").mkdir()
    (tmp_path / "keys").write_bytes(b"\xef\xbb\xbfsecond\r\n\r\n# rotated in May\r\n third \r\n")
    text = """
        [models.a]
        model = "local"
        chat-template = "t.jinja"
        cuda-graphs = [1, 2]
        adapters = { poet = "./poet", hub = "org/adapter" }
        [tenants.search]
        keys = "first"
        keys-file = "keys"
    """
    config = read(text)
    (model,) = config.models
    assert model.model == str(tmp_path / "local")
    assert model.settings.chat_template == tmp_path / "t.jinja"
    assert model.settings.lora_adapters == f"poet={tmp_path / 'poet'},hub=org/adapter"
    assert model.worker.cuda_graphs == "1,2"
    assert config.tenants["search"].keys == ("first", "second", "third")


def test_the_paths_in_lora_adapters_start_at_the_file_too(read, tmp_path):
    text = f'lora-adapters = "poet=./poet, hub=org/adapter"\n{CHAT}lora-adapters = "critic=./critic"'
    first, chat = read(text, "org/first").models
    assert parse_adapters(first.settings.lora_adapters, "") == {"poet": str(tmp_path / "poet"), "hub": "org/adapter"}
    assert parse_adapters(chat.settings.lora_adapters, "") == {"critic": str(tmp_path / "critic")}


def test_a_file_that_windows_saved_reads_as_a_clean_one(read):
    text = f"port = 9\n{CHAT}"
    assert read(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()) == read(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("port = 1\n[models.a\n", "line 2"),
        (CHAT.encode("utf-16"), "not UTF-8"),
        ("#" * MAX_FILE_BYTES + "\n", "larger than the limit"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("", "there is no model"),
        (f'{CHAT}quantise = "int8"', "models.chat.quantise is not a setting here; did you mean quantize"),
        (f"{CHAT}port = 1", "models.chat.port is not a setting here"),
        (f'{CHAT}quantize = "int3"', "models.chat.quantize: Input should be 'int8' or 'int4'"),
        (f"threads = 0\n{CHAT}", "^threads: "),
        (f"{CHAT}max-batch-size = 1\nmax_batch_size = 2", "set twice"),
        (f'{CHAT}draft-model = "x"', "models.chat: --draft-model needs --speculate"),
        (f'{CHAT}workers = 2\ndevice = "cuda:0"', "cannot share cuda:0"),
        ("[models.a]", "models.a needs model"),
        ('[[models]]\nmodel = "x"', "models must be a table"),
        ('[models.qwen3.5]\nmodel = "x"', "a name with a dot needs quotes"),
        ('[models."a b"]\nmodel = "x"', "no name for a model"),
        (f'{EMBED}{CHAT}[models.chat.adapters]\nembed = "./x"', "have the name embed"),
        (f'{EMBED}bus = "tcp://127.0.0.1:1"\n{CHAT}bus = "tcp://127.0.0.1:1"', "both have the bus"),
        (f'{CHAT}bus = "tcp://head"', "needs --bus-key"),
        (f'{CHAT}lora-adapters = "poet"', "takes NAME=PATH"),
        (f'served-model-name = "x"\n{CHAT}', "only MODEL on the command line"),
        (f"{CHAT}[tenants.a]", "tenants.a needs keys"),
        (f'{CHAT}[tenants.a]\nkeys-file = "absent"', "cannot read .*absent"),
        (f'{CHAT}[tenants.a]\nkeys-file = "a\\u0000"', "tenants.a.keys-file has a NUL"),
        (f'{CHAT}adapters.a = "~a\\u0000"', "models.chat.adapters.a has a NUL"),
        (f'api-key = ["secret\\u0000"]\n{CHAT}', "^api-key has a NUL"),
        (f'{CHAT}[tenants.a]\nkeys = ["secret", ""]', "tenants.a.keys: "),
        (f'{CHAT}[tenants.a]\nkeys = "secret"\n[tenants.b]\nkeys = "secret"', "tenants.b has a key that tenants.a"),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_wrong_file_is_refused_with_the_line_or_the_key(read, text, cause):
    with pytest.raises(FatalError, match=cause) as raised:
        read(text)
    assert "secret" not in str(raised.value)


def test_a_bus_moves_only_with_its_own_models_settings_or_key(read, tmp_path):
    def chat_bus(text, **flags):
        (model,) = read(f'bus = "tcp://head"\nbus-key = "bus.key"\n{text}', only=("chat",), **flags).models
        return model.bus.bus

    generate_keys(tmp_path)
    bus = chat_bus(CHAT)
    assert 5602 <= int(bus.removeprefix("tcp://head:")) <= 7600
    assert chat_bus(f'max-concurrent-requests = 9\n{EMBED}{CHAT}[tenants.a]\nkeys = "k"', threads=3) == bus
    assert chat_bus(f"{CHAT}threads = 3") != bus
    assert chat_bus(f"threads = 3\n{CHAT}") != bus
    assert chat_bus(f'{CHAT}adapters.a = "./a"') != bus
    assert chat_bus(f'{CHAT}max-loras = 1\nadapters.a = "./a"') == chat_bus(f"{CHAT}max-loras = 1")
    (tmp_path / "bus.key").unlink()
    generate_keys(tmp_path)
    assert chat_bus(CHAT) != bus


def test_slots_from_a_flag_count_on_a_private_bus_and_are_warned_of_on_a_shared_one(read):
    def before_and_after(top):
        return [read(f'{top}\n{CHAT}adapters.a = "{source}"', max_loras=4) for source in ("./old", "./new")]

    old, new = before_and_after("")
    assert old.models[0].digest == new.models[0].digest
    assert not new.warnings

    shared_bus = 'bus = "tcp://127.0.0.1"'
    _, new = before_and_after(shared_bus)
    assert new.models[0].bus == read(f'{shared_bus}\n{CHAT}adapters.a = "./new"').models[0].bus
    assert "chat: write max-loras in the file" in new.warnings[0]
    assert not before_and_after(f"{shared_bus}\nmax-loras = 4")[1].warnings


@pytest.mark.parametrize("line", ['lora-adapters = "a=./a"', 'served-model-name = "first"'])
def test_a_key_for_the_first_model_changes_no_other(read, line):
    old, new = (read(f"{top}\n{CHAT}", "org/first", "org/second").models for top in ("", line))
    assert old[0].digest != new[0].digest
    assert old[1:] == new[1:]


def test_a_whole_address_is_kept_and_a_scheduler_listens_on_the_host_of_its_flag(read):
    text = f'insecure-bus = true\n{CHAT}bus = "tcp://chat:7000"\n{EMBED}bus = "tcp://[fd00::1]"'
    first, chat, embed = read(text, "org/first", bus="tcp://0.0.0.0:5600").models
    assert first.bus.bus == "tcp://0.0.0.0:5600"
    assert (chat.bus.bus, chat.listen_address) == ("tcp://chat:7000", "tcp://0.0.0.0:7000")
    assert embed.listen_address == embed.bus.bus.replace("[fd00::1]", "0.0.0.0")


def test_check_opens_each_model(tiny_model, tmp_path, capsys):
    file = tmp_path / "tokenbus.toml"
    file.write_text(f'[models.a]\nmodel = "{tiny_model}"\n[tenants.b]\nkeys = "secret"')
    app(["check", str(file)])
    assert capsys.readouterr().out.splitlines() == [
        f"model a: {tiny_model}; to generate, with a context of 4096",
        "tenant b: 1 key",
        f"{file} is valid",
    ]
    file.write_text('[models.a]\nmodel = "./absent"')
    app(["check", str(file), "--skip-models"])
    with pytest.raises(FatalError, match=r"models\.a: .*absent"):
        app(["check", str(file)])


def test_every_version_derives_the_same_address(read):
    text = f'threads = 2\ninsecure-bus = true\n{CHAT}bus = "tcp://head"\nrope-factor = 1.5\nadapters.a = "./a"'
    (model,) = read(text).models
    assert (model.digest, model.bus.bus) == ("326a4a918894d8cd", "tcp://head:7372")


def test_a_host_with_no_gateway_needs_no_keys(tmp_path):
    file = tmp_path / "tokenbus.toml"
    file.write_text(f'port = 9\n{CHAT}[tenants.a]\nkeys-file = "absent"')
    config = read_config(CommandLine({"bus": "tcp://127.0.0.1"}, config_file=file, has_gateway=False))
    assert (config.tenants, config.gateway.port) == ({}, 8000)
