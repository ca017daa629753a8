"""A real Kubernetes API server on loopback, with no controller and no node, and Helm as its client."""

import json
import secrets
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import yaml

from tests.servers import free_ports, until

HELM_FOLDER = Path(__file__).parents[2] / "deploy/helm"
CHART = HELM_FOLDER / "tokenbus"
RELEASE = "tokenbus"
# Every part of the chart that is off by default, over example.yaml.
OPTIONS = {
    "models": {"Org/A_Long-Name.That:No-Object-Can-Have": {"settings": {"model": "m"}, "adapters": {"poet": "p"}}},
    "sets": [{"name": name, "lightImage": f"light:{name}", "workerImage": f"worker:{name}"} for name in ("a", "b")],
    "claims": {"models": "models", "cache": "cache"},
    "imagePullSecrets": [{"name": "pull"}],
    "env": [{"name": "TOKENBUS_JSON_OUTPUT", "value": "true"}],
    "gateway": {"encryptSdk": True, "podAnnotations": {"team": "search"}},
    "worker": {
        "autoscaling": {"enabled": True, "prometheusUrl": "http://prometheus:9090"},
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"key": "gpu", "operator": "Exists"}],
        "runtimeClassName": "nvidia",
    },
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "ingress": {"enabled": True, "host": "llm.example.com", "className": "nginx", "tlsSecret": "tls"},
}


def helm(*arguments, values):
    command = ["helm", *map(str, arguments), "--values", "-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=120)


def render_example(values):
    """The objects of example.yaml, with these values over it."""
    result = helm("template", RELEASE, CHART, "--values", HELM_FOLDER / "example.yaml", values=values)
    if result.returncode:
        raise ValueError(result.stderr)
    return [each for each in yaml.safe_load_all(result.stdout) if each]


class ApiServer:
    def __init__(self, http, kubeconfig):
        self.http = http
        self._kubeconfig = kubeconfig

    def create_namespace(self, name):
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.http.post("/api/v1/namespaces", json={"metadata": {"name": name, "labels": labels}}).raise_for_status()

    def create(self, namespace, manifest, **parameters):
        url = self._url(namespace, manifest["apiVersion"], manifest["kind"])
        return self.http.post(url, json=manifest, params={"fieldValidation": "Strict", **parameters})

    def by_name(self, namespace, api_version, kind):
        items = self.http.get(self._url(namespace, api_version, kind)).raise_for_status().json()["items"]
        return {item["metadata"]["name"]: item for item in items}

    def install(self, namespace, values):
        """Or upgrade."""
        options = ["--namespace", namespace, "--kubeconfig", self._kubeconfig]
        result = helm("upgrade", "--install", RELEASE, CHART, *options, values=values)
        assert result.returncode == 0, result.stderr

    def _url(self, namespace, api_version, kind):
        group = "/api/v1" if api_version == "v1" else f"/apis/{api_version}"
        resources = self.http.get(group).raise_for_status().json()["resources"]
        plural = next(resource["name"] for resource in resources if resource["kind"] == kind)
        return f"{group}/namespaces/{namespace}/{plural}"


@contextmanager
def run_api_server(folder):
    etcd_port, peer_port, port = free_ports(3)
    etcd_url = f"http://127.0.0.1:{etcd_port}"
    url = f"https://127.0.0.1:{port}"
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "signing.key", "2048"], check=True, capture_output=True)
    etcd = [
        "etcd",
        f"--data-dir={folder}/etcd",
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls=http://127.0.0.1:{peer_port}",
    ]
    api_server = [
        "kube-apiserver",
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # It refuses a loopback address.
        f"--secure-port={port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-account-issuer={url}",
        f"--service-account-key-file={folder}/signing.key",
        f"--service-account-signing-key-file={folder}/signing.key",
        "--watch-cache=false",  # It needs a newer etcd than conda-forge's.
        "--service-cluster-ip-range=10.0.0.0/24",
        "--disable-admission-plugins=ServiceAccount,RuntimeClass",  # These ask for objects that a cluster has.
    ]
    certificate = folder / "apiserver.crt"
    kubeconfig = {
        "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": str(certificate)}}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))

    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in (etcd, api_server):
            process = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(process.kill)
        until((folder / "apiserver.key").exists, 120)  # It is written after the certificate.
        verify = ssl.create_default_context(cafile=certificate)
        headers = {"Authorization": f"Bearer {token}"}
        http = httpx.Client(base_url=url, headers=headers, verify=verify, timeout=60, trust_env=False)

        def is_ready():
            assert process.poll() is None, (folder / "log").read_text()[-3000:]
            with suppress(httpx.TransportError):
                return http.get("/readyz").is_success

        until(is_ready, 120)
        yield ApiServer(http, folder / "kubeconfig")
