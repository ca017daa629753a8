"""The rendered chart, before a real API server and the real readers of its commands and files."""

import tomllib

import pytest

from tests.deploy.api_server import CHART, OPTIONS, helm, render_example
from tokenbus_cli.fleet.buses import NUM_DERIVED_BUSES, derive_address
from tokenbus_cli.main import app
from tokenbus_common.bus.direct import NUM_PORTS

CUSTOM_KINDS = {"ScaledObject", "ServiceMonitor"}  # Their schemas come with their operators.


def of_kind(objects, *kinds):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] in kinds}


def pod_templates(objects):
    return {name: each["spec"]["template"] for name, each in of_kind(objects, "Deployment", "StatefulSet").items()}


def config_files(objects):
    return {name: tomllib.loads(each["data"]["fleet.toml"]) for name, each in of_kind(objects, "ConfigMap").items()}


@pytest.fixture(scope="module")
def objects():
    return render_example(OPTIONS)


def test_helm_finds_no_fault():
    result = helm("lint", "--strict", CHART, values=OPTIONS)
    assert result.returncode == 0, result.stdout


def test_the_api_server_accepts_every_object_and_refuses_an_unknown_field(api_server, objects):
    api_server.create_namespace("objects")
    for manifest in objects:
        if manifest["kind"] not in CUSTOM_KINDS:
            response = api_server.create("objects", manifest)
            assert response.is_success, response.text
            assert "warning" not in response.headers
    service = of_kind(objects, "Service")["tokenbus"]
    assert "unknown field" in api_server.create("objects", {**service, "misspelt": 1}).text


def test_every_pod_meets_the_restricted_standard(api_server, objects):
    api_server.create_namespace("pods")
    for name, template in pod_templates(objects).items():
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": template["spec"]}
        response = api_server.create("pods", pod)
        assert response.is_success, response.text
    pod["spec"] = {**pod["spec"], "securityContext": {}}
    assert "violates PodSecurity" in api_server.create("pods", pod, dryRun="All").text


def test_each_container_runs_the_command_of_its_name(objects):
    for template in pod_templates(objects).values():
        (container,) = template["spec"]["containers"]
        command, _, _ = app.parse_args(container["command"][1:] + container["args"], exit_on_error=False)
        assert command.__name__ == container["name"]


def test_each_bus_names_the_service_of_its_own_scheduler(objects):
    for file_name, file in config_files(objects).items():
        for model, table in file["models"].items():
            selector = of_kind(objects, "Service")[table["bus"].removeprefix("tcp://")]["spec"]["selector"]
            pods = pod_templates(objects).values()
            (pod,) = [pod["spec"] for pod in pods if selector.items() <= pod["metadata"]["labels"].items()]
            assert pod["containers"][0]["name"] == "scheduler"
            assert f"--only={model}" in pod["containers"][0]["args"]
            assert pod["volumes"][0]["configMap"]["name"] == file_name.replace("gateway", "set-a")


def test_the_network_policy_opens_exactly_the_ports_of_the_buses_and_of_kv_transfer(objects):
    addresses = [derive_address("tcp://host", "m", f"{index:x}") for index in range(NUM_DERIVED_BUSES)]
    first_ports = [int(address.rpartition(":")[2]) for address in addresses]
    buses, transfer = of_kind(objects, "NetworkPolicy")["tokenbus-bus"]["spec"]["ingress"][0]["ports"]
    assert (buses["port"], buses["endPort"]) == (min(first_ports), max(first_ports) + 1)
    worker = pod_templates(render_example({}))["tokenbus-blue-chat-worker"]["spec"]["containers"][0]
    assert f"--transfer-port={transfer['port']}" in worker["args"]
    assert transfer["endPort"] == transfer["port"] + NUM_PORTS - 1


def test_a_model_with_prefill_workers_has_a_deployment_for_each_phase(api_server):
    objects = render_example({"models": {"chat": {"prefillWorker": {"replicas": 3}}}})
    deployments = of_kind(objects, "Deployment")
    api_server.create_namespace("phases")
    for name, phase, replicas in [
        ("chat-prefill", "prefill", 3),
        ("chat-worker", "decode", 2),
        ("embed-worker", "", 1),
    ]:
        deployment = deployments[f"tokenbus-blue-{name}"]
        assert api_server.create("phases", deployment).is_success
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        _, arguments, _ = app.parse_args(container["command"][1:] + container["args"], exit_on_error=False)
        assert arguments.kwargs["worker"].phase == (phase or "both")
        assert deployment["spec"]["replicas"] == replicas
        assert ("limits" in container["resources"]) == bool(phase)


def test_a_models_values_reach_its_pods_alone():
    workers = of_kind(render_example({}), "Deployment")
    for model, replicas, limits in [("chat", 2, {"nvidia.com/gpu": 1}), ("embed", 1, None)]:
        spec = workers[f"tokenbus-blue-{model}-worker"]["spec"]
        assert spec["replicas"] == replicas
        assert spec["template"]["spec"]["containers"][0]["resources"].get("limits") == limits


def test_a_model_can_turn_off_what_all_workers_have():
    worker = {"gpus": 2, "autoscaling": OPTIONS["worker"]["autoscaling"]}
    own_worker = {"gpus": 0, "autoscaling": {"enabled": False}}
    objects = render_example({"worker": worker, "models": {"embed": {"worker": own_worker}}})
    assert of_kind(objects, "ScaledObject").keys() == {"tokenbus-blue-chat-worker", "tokenbus-blue-rerank-worker"}
    assert "limits" not in pod_templates(objects)["tokenbus-blue-embed-worker"]["spec"]["containers"][0]["resources"]


def test_an_upgrade_leaves_the_number_of_autoscaled_workers_alone(objects):
    scaled = {each["spec"]["scaleTargetRef"]["name"] for each in of_kind(objects, "ScaledObject").values()}
    assert scaled
    assert scaled == {name for name, each in of_kind(objects, "Deployment").items() if "replicas" not in each["spec"]}


def test_an_edit_changes_the_files_and_no_pod():
    settings = {"kv-cache-tokens": 10_000_000, "cuda-graphs": [1, 2], "swap-space": 0.5, "deterministic": True}
    adapters = {"poet": '/models/<"é">'}
    edit = {"settings": settings, "models": {"chat": {"adapters": adapters}}, "tenants": {"new": {}}}
    edited = render_example(edit | {"defaultModel": "rerank"})
    assert pod_templates(edited) == pod_templates(render_example({}))
    file = config_files(edited)["tokenbus-gateway"]
    assert repr({key: file[key] for key in settings}) == repr(settings)  # A whole number must not become a float.
    assert list(file["models"]) == ["rerank", "chat", "embed"]
    assert file["models"]["chat"]["adapters"] == adapters
    assert file["tenants"]["new"] == {"keys-file": "/keys/tenant-new"}


def test_no_pod_is_killed_before_its_streams_have_had_their_time():
    objects = render_example({"drain": {"streamSeconds": 1000, "endpointSeconds": 30, "configSeconds": 200}})
    assert config_files(objects)["tokenbus-gateway"]["graceful-termination-timeout"] == 1000
    for name, template in pod_templates(objects).items():
        pause = int(template["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1])
        is_gateway = name == "tokenbus-gateway"
        assert pause == (30 if is_gateway else 1200)
        assert template["spec"]["terminationGracePeriodSeconds"] > (1030 if is_gateway else 1200)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"worker": {"replica": 2}}, "replica"),
        ({"scheduler": {"replicas": 2}}, "replicas"),
        ({"settings": {"port": 80}}, "port"),
        ({"settings": {"log_level": "debug"}}, "log_level"),
        ({"tenants": {"search": {"keys": ["secret"]}}}, "keys"),
        ({"models": {"new": {"settings": {}}}}, "'model'"),
        ({"defaultModel": "absent"}, "not among the models"),
        ({"sets": OPTIONS["sets"][:1] * 2}, "two sets"),
        ({"worker": {"autoscaling": {"enabled": True}}}, "prometheusUrl"),
        ({"worker": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "above maxReplicas"),
        ({"ingress": {"enabled": True}}, "needs a host"),
    ],
)
def test_a_wrong_value_is_refused(values, cause):
    with pytest.raises(ValueError, match=cause):
        render_example(values)
