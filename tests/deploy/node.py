"""A stand-in for the controllers and a kubelet, which runs a namespace's workloads as processes.

A pod gets a loopback address of its own, and a folder for each volume. Its command, variables, probes, hook and files
are the chart's, with those folders for the mount paths, and addresses for 0.0.0.0 and the names of Services.
Images, users and resource limits are not applied.
"""

import base64
import itertools
import os
import re
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.servers import until

PROBE_PAUSE_SECONDS = 0.3  # Each probe starts three processes.


class Pod:
    def __init__(self, node, template, address):
        self.template = template
        self.address = address
        self._node = node
        self._container = template["spec"]["containers"][0]
        self._volumes = {volume["name"]: volume for volume in template["spec"]["volumes"]}
        self._mounts = {mount["mountPath"]: self._volumes[mount["name"]] for mount in self._container["volumeMounts"]}
        self._folders = {path: node.new_folder() for path in self._mounts} | node.claim_folders
        self._hook = None
        self.update_volumes()
        program, *arguments = map(self._localize, self._container["command"] + self._container["args"])
        assert program == "tokenbus"
        self.process = node.processes.start(*arguments, env=self._variables())

    def update_volumes(self):
        """As a kubelet does: each file is a link through `..data`, which is replaced in one step."""
        for path, volume in self._mounts.items():
            folder = self._folders[path]
            files = self._node.volume_files(volume)
            if not files:
                continue
            version = Path(tempfile.mkdtemp(dir=folder, prefix=".."))
            for name, text in files.items():
                (version / name).write_text(self._localize(text) if "configMap" in volume else text)
            (folder / "..next").symlink_to(version.name)
            (folder / "..next").replace(folder / "..data")
            for name in files:
                with suppress(FileExistsError):
                    (folder / name).symlink_to(f"..data/{name}")

    def url(self, port_name):
        port = next(port["containerPort"] for port in self._container["ports"] if port["name"] == port_name)
        return f"http://{self.address}:{port}"

    def passes_probes(self):
        time.sleep(PROBE_PAUSE_SECONDS)
        assert self.process.poll() is None, self.process.output()
        return all(self._passes(probe) for name, probe in self._container.items() if name.endswith("Probe"))

    def delete(self):
        """Begin the preStop hook, after which the process gets SIGTERM."""
        self._hook = subprocess.Popen(self._container["lifecycle"]["preStop"]["exec"]["command"])
        threading.Thread(target=self._terminate_after_hook, daemon=True).start()

    def end_hook(self):
        if self._hook:
            self._hook.kill()

    def _terminate_after_hook(self):
        self._hook.wait()
        with suppress(psutil.NoSuchProcess):
            self.process.terminate()

    def _passes(self, probe):
        if "exec" in probe:
            command = list(map(self._localize, probe["exec"]["command"]))
            return subprocess.run(command, capture_output=True).returncode == 0
        with suppress(httpx.TransportError):
            return self._node.http.get(self.url(probe["httpGet"]["port"]) + probe["httpGet"]["path"]).is_success
        return False

    def _variables(self):
        variables = {}
        for variable in self._container.get("env", []):
            if "value" in variable:
                variables[variable["name"]] = self._localize(variable["value"])
                continue
            source = variable["valueFrom"]["secretKeyRef"]
            entries = self._node.secret(source["name"])
            if source["key"] in entries or not source.get("optional"):
                variables[variable["name"]] = entries[source["key"]]
        return variables

    def _localize(self, text):
        mount_path = rf"(?<![\w/])({'|'.join(self._folders)})\b"
        text = re.sub(mount_path, lambda match: str(self._folders[match[0]]), text)
        text = re.sub(r"(?<=tcp://)[a-z][\w-]+", lambda match: self._node.resolve(match[0]), text)
        return text.replace("0.0.0.0", self.address)


class Node:
    """Runs one pod of each workload. `pods` has them by the workload's name."""

    def __init__(self, api_server, namespace, processes, folder, claim_folders):
        self.pods = {}
        self.claim_folders = claim_folders  # by the mount path, which must read the same in every pod's file
        self.processes = processes
        self.http = httpx.Client(trust_env=False)
        self._api_server = api_server
        self._namespace = namespace
        self._folder = folder
        self._deleted = []
        self._addresses = {}  # by the workload's name
        self._free_addresses = (f"127.77.{os.getpid() % 256}.{number}" for number in itertools.count(1))

    def sync(self):
        """Start and delete pods to match the workloads. A changed one's old pod goes once the new one is ready."""
        templates = self._templates()
        for name in self.pods.keys() - templates.keys():
            self._delete(self.pods.pop(name))
        changed = [name for name in templates if name not in self.pods or self.pods[name].template != templates[name]]
        replaced = [self.pods[name] for name in changed if name in self.pods]
        self._addresses |= {name: next(self._free_addresses) for name in changed}
        self.pods |= {name: Pod(self, templates[name], self._addresses[name]) for name in changed}
        for pod in self.pods.values():
            until(pod.passes_probes, 240)
        for pod in replaced:
            self._delete(pod)

    def update_volumes(self):
        """A kubelet does this late, and not for a pod that is being deleted."""
        for pod in self.pods.values():
            pod.update_volumes()

    def end_hooks(self):
        for pod in self._deleted:
            pod.end_hook()

    def resolve(self, service):
        """The address of the pod that a headless Service selects. The pod need not have started."""
        selector = self._get("v1", "Service")[service]["spec"]["selector"].items()
        (name,) = [name for name, pod in self._templates().items() if selector <= pod["metadata"]["labels"].items()]
        return self._addresses[name]

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self._folder, prefix="volume-"))

    def volume_files(self, volume):
        if source := volume.get("configMap"):
            return self._get("v1", "ConfigMap")[source["name"]]["data"]
        if source := volume.get("secret"):
            entries = self.secret(source["secretName"])
            return {item["path"]: entries[item["key"]] for item in source["items"]} if "items" in source else entries
        return {}

    def secret(self, name):
        return {key: base64.b64decode(value).decode() for key, value in self._get("v1", "Secret")[name]["data"].items()}

    def _delete(self, pod):
        pod.delete()
        self._deleted.append(pod)

    def _templates(self):
        workloads = self._get("apps/v1", "Deployment") | self._get("apps/v1", "StatefulSet")
        return {name: workload["spec"]["template"] for name, workload in workloads.items()}

    def _get(self, api_version, kind):
        return self._api_server.by_name(self._namespace, api_version, kind)
