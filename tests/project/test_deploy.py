"""A real kube-apiserver accepts the manifests in deploy/, and the programs their settings."""

import contextlib
import re
import secrets
import shlex
import ssl
from pathlib import Path

import httpx
import pytest
import trustme
from cyclopts import CycloptsError

from tests.conftest import require_program
from tests.project.references import APPS
from tests.support.processes import Process, free_port

DEPLOY = Path(__file__).parents[2] / "deploy"
MANIFESTS, UNITS = DEPLOY / "kubernetes", DEPLOY / "systemd"
DAEMONS = "rewarm-server", "rewarm-worker", "rewarm-agent"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """An admin's client of an API server that has no nodes and no controllers."""
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls")
    authority.private_key_pem.write_to_path(folder / "key")
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    store, peer, port = *(f"http://127.0.0.1:{free_port()}" for _ in range(2)), free_port()
    etcd = [
        require_program("etcd"),
        f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
    ]
    apiserver = [
        require_program("kube-apiserver"),
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        "--tls-cert-file=tls",
        "--tls-private-key-file=tls",
        "--token-auth-file=tokens",
        "--service-account-issuer=test",
        "--service-account-key-file=key",
        "--service-account-signing-key-file=key",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--allow-privileged",
        # No controller runs to create a namespace's default service account.
        "--disable-admission-plugins=ServiceAccount",
    ]
    client = httpx.Client(
        base_url=f"https://127.0.0.1:{port}",
        headers={"authorization": f"Bearer {token}"},
        verify=trust,
        trust_env=False,
        timeout=30,
    )

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return client.get("/readyz").is_success

    with client, contextlib.ExitStack() as stack:
        stack.callback(Process(etcd, folder, "etcd").start().kill)
        stack.callback((process := Process(apiserver, folder, "apiserver").start()).kill)
        process.wait_until(is_ready)
        yield client


def create(api, document, **params):
    version, kind = (
        re.search(rf"^{key}: (\S+)", document, re.M)[1] for key in ("apiVersion", "kind")
    )
    group = "api" if version == "v1" else "apis"
    scope = "" if kind == "Namespace" else "namespaces/rewarm/"
    return api.post(
        f"/{group}/{version}/{scope}{kind.lower()}s",
        params={"fieldValidation": "Strict"} | params,
        headers={"content-type": "application/yaml"},
        content=document,
    )


def listed_manifests():
    return re.findall(r"- (\S+\.yaml)$", (MANIFESTS / "kustomization.yaml").read_text(), re.M)


@pytest.fixture(scope="module")
def created(api):
    """Every object as the API server has stored it, by kind and name."""
    objects = {}
    for name in listed_manifests():
        for document in (MANIFESTS / name).read_text().split("\n---\n"):
            response = create(api, document)
            assert response.status_code == 201, response.text
            assert "warning" not in response.headers
            stored = response.json()
            objects[stored["kind"], stored["metadata"]["name"]] = stored
    return objects


def pod_template(created, name):
    kind = "Deployment" if name == "rewarm-server" else "DaemonSet"
    return created[kind, name]["spec"]["template"]


@pytest.fixture
def parse(monkeypatch):
    """A function that parses a daemon's command line and environment into its settings."""

    def settings(command, env):
        app = APPS[Path(command[0]).name]
        # A program ignores unknown variables, so check their names here.
        flags = {argument.name for argument in app.assemble_argument_collection()}
        for name, value in env.items():
            if name.startswith("REWARM_"):
                assert name.replace("REWARM_", "--").replace("_", "-").lower() in flags, name
                monkeypatch.setenv(name, value)
        _, arguments, _ = app.parse_args(command[1:], exit_on_error=False, print_error=False)
        return arguments.arguments["settings"]

    return settings


def test_the_kustomization_lists_every_manifest():
    assert {*listed_manifests(), "kustomization.yaml"} == {
        path.name for path in MANIFESTS.iterdir()
    }


@pytest.mark.parametrize("name", DAEMONS)
def test_a_daemons_pod_is_admitted(api, created, name):
    pod = pod_template(created, name) | {"apiVersion": "v1", "kind": "Pod"}
    pod["metadata"] = pod["metadata"] | {"name": name}
    params = {"fieldValidation": "Strict", "dryRun": "All"}
    response = api.post("/api/v1/namespaces/rewarm/pods", params=params, json=pod)
    assert response.status_code == 201, response.text


def test_a_misspelt_field_is_refused(api, created):
    document = (MANIFESTS / "worker.yaml").read_text().replace("hostNetwork:", "hostNetworks:")
    response = create(api, document, dryRun="All")
    assert response.status_code == 400
    assert "spec.template.spec.hostNetworks" in response.json()["message"]


@pytest.mark.parametrize("name", DAEMONS)
def test_a_daemon_accepts_the_settings_of_its_pod(created, parse, tmp_path, name):
    (container,) = pod_template(created, name)["spec"]["containers"]
    assert "command" not in container, "that would replace the image's PID 1"
    for key, text in created.get(("ConfigMap", name), {}).get("data", {}).items():
        (tmp_path / key).write_text(text)
    command = [word.replace("/etc/rewarm/config", str(tmp_path)) for word in container["args"]]
    assert command[0] == name
    env = {variable["name"]: variable.get("value", "x") for variable in container["env"]}
    settings = parse(command, env)
    # The agent's check would open files that exist only in its pod.
    if name != "rewarm-agent":
        settings.check()
    mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
    for path in re.findall(r"=(/(?:etc|var)/\S+)", " ".join(container["args"])):
        assert {path, str(Path(path).parent)} & mounts, f"{path} is in no volume"


def test_the_worker_has_time_to_evacuate_before_its_pod_ends(created):
    pod = pod_template(created, "rewarm-worker")["spec"]
    assert "--on-terminate=evacuate" in pod["containers"][0]["args"]
    assert pod["terminationGracePeriodSeconds"] >= 600


def test_the_probes_use_the_plaintext_port(created):
    (container,) = pod_template(created, "rewarm-server")["spec"]["containers"]
    for kind, service in {"startup": "liveness", "liveness": "liveness", "readiness": ""}.items():
        probe = container[f"{kind}Probe"]["grpc"]
        assert f"--health-listen=0.0.0.0:{probe['port']}" in container["args"]
        assert probe["service"] == service


def test_the_headless_service_selects_the_replicas(created):
    service = created["Service", "rewarm-server"]["spec"]
    assert service["clusterIP"] == "None"
    assert service["selector"] == pod_template(created, "rewarm-server")["metadata"]["labels"]


@pytest.mark.parametrize("name", DAEMONS)
def test_a_daemon_accepts_the_settings_of_its_unit(parse, name):
    text = (UNITS / f"{name}.service").read_text().replace("\\\n", " ")
    (line,) = re.findall(r"^ExecStart=(.*)", text, re.M)
    credentials = re.findall(r"\$\{CREDENTIALS_DIRECTORY\}/(\S+)", text)
    assert set(credentials) == set(re.findall(r"LoadCredential=(.*):", text))
    command = [re.sub(r"^--config=.*/", f"--config={UNITS}/", word) for word in shlex.split(line)]
    assert command[0] == f"/opt/rewarm/bin/{name}"
    pairs = shlex.split(" ".join(re.findall(r"^Environment=(.*)", text, re.M)))
    settings = parse(command, dict(pair.split("=", 1) for pair in pairs))
    if name != "rewarm-agent":
        settings.check()


def test_a_misspelt_flag_is_refused(parse):
    with pytest.raises(CycloptsError, match="--redis-uri"):
        parse(["rewarm-server", "--redis-uri=x"], {})


def test_a_misspelt_variable_is_noticed(parse):
    with pytest.raises(AssertionError, match="REWARM_REDIS_URI"):
        parse(["rewarm-server"], {"REWARM_REDIS_URI": "x"})
