"""The manifests: their pods' commands as processes, and their acceptance by a real API server."""

import json
import re
import secrets
import shutil

import pytest
import yaml
from deploy.hosts import GET, ROOT, Host, Network, assert_trainers_share_a_job

from feedline.worker.settings import DRAIN_SECONDS

FOLDER = ROOT / "deploy" / "kubernetes"
OBJECTS = {
    each["kind"]: each
    for path in FOLDER.glob("*.yaml")
    for each in yaml.safe_load_all(path.read_text())
    if "metadata" in each
}
PODS = {kind: OBJECTS[kind]["spec"]["template"] for kind in ("StatefulSet", "Deployment", "Job")}
[METRIC] = [each["external"] for each in OBJECTS["HorizontalPodAutoscaler"]["spec"]["metrics"]]


class Pod:
    """Does with a pod's one container what a kubelet would."""

    def __init__(self, network, name, kind, key, index=0):
        [self.container] = PODS[kind]["spec"]["containers"]
        fields = {
            "status.podIP": network.addresses[name],
            "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index),
            "requests.cpu": self.container["resources"]["requests"]["cpu"],
        }
        environment = {v["name"]: _value(v, fields) for v in self.container["env"]}
        mounts = [
            (network.folder / mount["name"], mount["mountPath"], mount.get("readOnly", False))
            for mount in self.container["volumeMounts"]
            if mount["mountPath"] != "/tmp"
        ]
        self.host = Host(network, name, mounts, environment)
        for volume in PODS[kind]["spec"]["volumes"]:
            if "secret" in volume:
                path = network.folder / volume["name"] / "cluster.pem"
                if not path.exists():
                    shutil.copyfile(key.path, path)
                path.chmod(volume["secret"].get("defaultMode", 0o644))
        command = [
            re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], word)
            for word in self.container["command"]
        ]
        self.process = self.host.start(*command)

    def url(self, port, path):
        [number] = [p["containerPort"] for p in self.container["ports"] if p["name"] == port]
        return f"http://{self.host.address}:{number}{path}"

    def pass_probes(self, prober):
        probes = [self.container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
        for url in dict.fromkeys(self.url(**probe["httpGet"]) for probe in probes):
            prober.wait_for(self.process, "python", "-c", GET, url)


def _value(variable, fields):
    if "value" in variable:
        return variable["value"]
    [reference] = variable["valueFrom"].values()
    return fields[reference.get("fieldPath") or reference["resource"]]


def test_the_pods_run_as_the_manifests_say(tmp_path, own_key):
    service = OBJECTS["Service"]["metadata"]["name"]
    with Network(tmp_path, [service, "worker", "rank-0", "rank-1"]) as network:
        worker = Pod(network, "worker", "Deployment", own_key)  # Pods start in any order.
        dispatcher = Pod(network, service, "StatefulSet", own_key)
        ranks = [Pod(network, f"rank-{i}", "Job", own_key, i) for i in range(2)]
        outside = ranks[0].host
        dispatcher.pass_probes(outside)
        worker.pass_probes(outside)
        status = assert_trainers_share_a_job(
            [rank.process for rank in ranks],
            lambda: outside.status(outside.environment["FEEDLINE_ADDRESS"]),
        )

        # The autoscaler divides a metric that exists by the executors that a pod really has.
        executors = len(status["workers"][0]["executors"])
        assert METRIC["target"] == {"type": "AverageValue", "averageValue": str(executors)}
        port = PODS["StatefulSet"]["metadata"]["annotations"]["prometheus.io/port"]
        metrics = outside.run("python", "-c", GET, f"http://{service}:{port}/metrics").stdout
        assert re.search(rf"^{METRIC['metric']['name']} \d", metrics, re.MULTILINE)
        adapter = yaml.safe_load((FOLDER / "prometheus-adapter-values.yaml").read_text())
        [rule] = adapter["rules"]["external"]
        assert rule["seriesQuery"].partition("{")[0] == METRIC["metric"]["name"]

        assert PODS["Deployment"]["spec"]["terminationGracePeriodSeconds"] > DRAIN_SECONDS + 1
        worker.process.terminate()
        assert worker.process.wait() == 0
    assert (tmp_path / "journal" / "journal.sqlite").stat().st_size


def start_api_server(host, signing_key):
    """Returns a function that runs kubectl against it."""
    token, folder = secrets.token_hex(), host.folder
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    host.start("etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync")
    server = host.start(
        "kube-apiserver",
        "--bind-address=127.0.0.1",
        f"--advertise-address={host.address}",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder}/tokens",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=198.51.100.0/24",
        "--service-account-issuer=https://localhost",
        f"--service-account-key-file={signing_key}",
        f"--service-account-signing-key-file={signing_key}",
    )
    command = [
        "kubectl",
        "--server=https://127.0.0.1:6443",
        f"--certificate-authority={folder}/apiserver.crt",
        f"--token={token}",
        "--namespace=feedline",
        "--warnings-as-errors",
    ]
    host.wait_for(server, *command, "get", "--raw=/readyz")
    return lambda *arguments, **options: host.run(*command, *arguments, **options)


@pytest.mark.skipif(
    not all(map(shutil.which, ["kube-apiserver", "etcd", "kubectl"])),
    reason="needs kube-apiserver, etcd and kubectl",
)
def test_an_api_server_accepts_the_manifests(tmp_path, own_key):
    with Network(tmp_path, ["control"]) as network:
        kubectl = start_api_server(Host(network, "control"), own_key.path)
        kubectl("apply", "--validate=strict", "--kustomize", FOLDER)
        kubectl("apply", "--validate=strict", "--filename", FOLDER / "example-trainers.yaml")
        kubectl("create", "secret", "generic", "feedline-key", f"--from-file={own_key.path}")
        kubectl("create", "serviceaccount", "default")  # A controller would.

        def create_pod(spec):
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec}
            flags = ["--validate=strict", "--dry-run=server", "--filename=-"]
            return kubectl("create", *flags, input=json.dumps(pod), check=False)

        # Pod Security only warns of templates. It is enforced on the pods that are made from them.
        stored = kubectl("get", "statefulsets,deployments,jobs", "--output=json").stdout
        workloads = json.loads(stored)["items"]
        assert len(workloads) == len(PODS)
        for workload in workloads:
            spec = workload["spec"]["template"]["spec"]
            assert spec["volumes"][0]["secret"]["defaultMode"] == 0o440
            spec["volumes"] += [
                {"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": "c"}}
                for claim in workload["spec"].get("volumeClaimTemplates", [])
            ]
            assert (created := create_pod(spec)).returncode == 0, created.stderr

        assert "unknown field" in create_pod({**spec, "colour": "red"}).stderr
        assert 'PodSecurity "restricted' in create_pod({**spec, "securityContext": {}}).stderr
