"""Manifests against what `kubectl get` prints. The live objects follow the API's reference."""

import copy
import json
from base64 import b64encode

import pytest

import pipeline
from tests.secrets.test_secrets import everything_in
from tests.support import query, write

MANIFESTS = """\
# Source: shop/templates/all.yaml
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: shop, creationTimestamp: null, annotations: {}}
spec:
  replicas: 2
  paused: no
  strategy: {}
  template:
    spec:
      nodeSelector: {}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: conf, configMap: {name: shop, defaultMode: 0644}}
      containers:
        - name: app
          args: []
          env: [{name: A, value: ""}, {name: B, value: b}]
          ports: [{containerPort: 53}, {containerPort: 53, protocol: UDP}, {containerPort: 80}]
          volumeMounts: [{name: conf, mountPath: /etc/shop, readOnly: false}]
          resources: {limits: {cpu: 1.5, memory: 1.5Gi}, requests: null}
        - name: log
status: {}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: "system:shop", namespace: prod}
rules: [{resources: [pods], verbs: [get]}]
---
kind: ConfigMap
metadata: {name: shop, namespace: prod}
data: {colour: blue}
---
kind: Secret
metadata: {name: db, namespace: prod}
data: {user: b2xk, host: UzNDUi1ob3N0}
stringData: {user: S3CR-user}
"""
APP = {
    "name": "app",
    "imagePullPolicy": "Always",
    "env": [{"name": "B", "value": "b"}, {"name": "A"}],
    "ports": [
        {"containerPort": 80, "protocol": "TCP"},
        {"containerPort": 53, "protocol": "TCP"},
        {"containerPort": 53, "protocol": "UDP"},
    ],
    "volumeMounts": [{"name": "conf", "mountPath": "/etc/shop"}],
    "resources": {"limits": {"cpu": "1500m", "memory": "1536Mi"}},
}
VOLUMES = [
    {"name": "conf", "configMap": {"name": "shop", "defaultMode": 420}},
    {"name": "cache", "emptyDir": {}},
]


def live(kind, name, namespace="prod", **more):
    metadata = {
        "name": name,
        "uid": "1",
        "generation": 3,
        "managedFields": [{"manager": "kubectl"}],
    }
    metadata |= {"namespace": namespace} if namespace else {}
    return {"kind": kind, "metadata": metadata, "status": {"phase": "Active"}, **more}


def encoded(text):
    return b64encode(text.encode()).decode()


def cluster():
    pod = {"containers": [{"name": "log", "resources": {}}, APP], "volumes": VOLUMES}
    spec = {"replicas": 2, "strategy": {"type": "RollingUpdate"}, "template": {"spec": pod}}
    secret = live("Secret", "db", data={"user": encoded("S3CR-user"), "host": encoded("S3CR-host")})
    secret["metadata"]["annotations"] = {
        "kubectl.kubernetes.io/last-applied-configuration": '{"stringData":{"user":"S3CR-user"}}',
        "kapp.k14s.io/original": '{"stringData":{"user":"S3CR-user"}}',
    }
    role = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "rules": [{"resources": ["pods"], "verbs": ["get"]}],
    }
    return copy.deepcopy(
        [
            live("Deployment", "shop", apiVersion="apps/v1", spec=spec),
            live("ClusterRole", "system:shop", None, **role),
            live("ConfigMap", "shop", data={"colour": "blue"}),
            secret,
            live("Pod", "shop-5d9c"),
        ]
    )


@pytest.fixture
def against(run):
    def run_on(objects, manifests=MANIFESTS, **settings):
        write("deploy/base/all.yaml", manifests)
        write(
            "deploy/kustomization.yaml",
            "apiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization",
        )
        text = json.dumps({"apiVersion": "v1", "items": objects, "kind": "List"}, indent=4)
        observed = {"observed": write("live.json", text)}
        return run(target="deploy", preset="kubernetes", **observed | settings)

    return run_on


IDS = ["ClusterRole//system:shop", "ConfigMap/prod/shop", "Deployment/prod/shop", "Secret/prod/db"]
FORMS = {
    "list.json": lambda items: json.dumps({"items": items, "kind": "List"}),
    "one-by-one.json": lambda items: "\n".join(json.dumps(one, indent=4) for one in items),
    "both.jsonl": lambda items: f"{json.dumps({'items': items[1:]})}\n{json.dumps(items[0])}",
    "list.yaml": lambda items: "items:\n" + "".join(f"- {json.dumps(one)}\n" for one in items),
    "one-by-one.yaml": lambda items: "\n---\n".join(map(json.dumps, items)),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_cluster_that_runs_its_manifests_conforms_without_a_word(against, name):
    report = against([], observed=write(name, FORMS[name](cluster())))
    assert report.rows("leaves", "doc_id, path", "deviates") == []
    assert report.rows("documents", "doc_id", "conforms") == [(one,) for one in IDS]
    assert (report.warnings, report.rejects()) == ([], [])
    assert (
        report.rows("leaves", "path", "path SIMILAR TO '.*(status|uid|managed|last-app).*'") == []
    )


POD = "/spec/template/spec"


@pytest.mark.parametrize(
    ("change", "path"),
    [
        (lambda pod: pod["containers"].append({"name": "miner"}), "/containers/miner/name"),
        (lambda pod: pod["containers"][1].update(args=["-v"]), "/containers/app/args/0"),
        (
            lambda pod: pod["containers"][1]["env"][1].update(value="a"),
            "/containers/app/env/A/value",
        ),
        (
            lambda pod: pod["containers"][1]["volumeMounts"][0].update(readOnly=True),
            "/containers/app/volumeMounts/~1etc~1shop/readOnly",
        ),
        (
            lambda pod: pod["containers"][1]["resources"]["limits"].update(cpu="2"),
            "/containers/app/resources/limits/cpu",
        ),
        (
            lambda pod: pod.update(
                volumes=[VOLUMES[0], {"name": "cache", "hostPath": {"path": "/"}}]
            ),
            "/volumes/cache/hostPath/path",
        ),
    ],
    ids=range(6),
)
def test_what_someone_edited_is_found(against, change, path):
    objects = cluster()
    change(objects[0]["spec"]["template"]["spec"])
    assert against(objects).rows("leaves", "path", "deviates") == [(POD + path,)]


def test_what_a_pod_is_given_is_no_drift(against):
    mount = {
        "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount",
        "name": "kube-api-access-x1",
    }
    wanted = {
        "containers": [{"name": "a", "volumeMounts": []}],
        "volumes": [],
        "tolerations": [{"key": "gpu"}],
    }
    given = {
        "containers": [{"name": "a", "volumeMounts": [mount]}],
        "volumes": [{"name": "kube-api-access-x1", "projected": {"defaultMode": 420}}],
        "tolerations": [{"key": "node.kubernetes.io/not-ready"}, {"key": "gpu"}],
    }
    manifest = json.dumps({"kind": "Pod", "metadata": {"name": "a"}, "spec": wanted})
    assert against([live("Pod", "a", spec=given)], manifest).counts["conforming"] == 1


def test_a_rule_that_allows_all_is_not_as_good_as_none(against):
    manifest = "{kind: NetworkPolicy, metadata: {name: a}, spec: {podSelector: {}, ingress: [{}]}}"
    report = against([live("NetworkPolicy", "a", spec={"podSelector": {}})], manifest)
    assert report.rows("leaves", "path", "deviates") == [("/spec/ingress/0",)]


def test_a_selector_that_was_narrowed_is_drift_and_an_address_that_was_given_is_none(against):
    manifest = '{kind: Thing, metadata: {name: a}, spec: {podSelector: {}, clusterIP: ""}}'
    spec = {"podSelector": {"matchLabels": {"app": "x"}}, "clusterIP": "10.0.0.1"}
    report = against([live("Thing", "a", spec=spec)], manifest)
    assert report.rows("leaves", "path", "deviates") == [("/spec/podSelector/matchLabels/app",)]


def test_the_argument_after_a_secret_flag_is_masked(against):
    def pod(password):
        args = ["-v", "--db-password", password, "--port", "80", "--token", "--quiet"]
        return {"containers": [{"name": "a", "args": args}]}

    manifest = json.dumps({"kind": "Pod", "metadata": {"name": "a"}, "spec": pod("S3CR-1")})
    report = against([live("Pod", "a", spec=pod("S3CR-2"))], manifest)
    shown = report.rows("leaves", "path, observed_value, deviates", "path LIKE '%args%'")
    assert [value for _, value, _ in shown] == pod("***")["containers"][0]["args"]
    assert [path for path, _, deviates in shown if deviates] == ["/spec/containers/a/args/2"]
    assert "S3CR" not in everything_in("report")


def test_a_secrets_data_is_masked_and_a_config_maps_is_not(cli, against):
    objects = cluster()
    objects[2]["data"]["colour"] = "red"
    objects[3]["data"] |= {"user": encoded("S3CR-other"), "more": encoded("S3CR-more")}
    report = against(
        objects, labels={"a": "/metadata/annotations", "d": "/data", "u": "/data/user"}
    )
    assert report.rows("leaves", "path, target_value, observed_value", "deviates") == [
        ("/data/colour", "blue", "red"),
        ("/data/user", "***", "***"),
    ]
    cli("html", "report", "--out", "page.html")
    stored = everything_in("report", "page.html")
    assert "S3CR" not in stored
    assert encoded("S3CR-u")[:6] not in stored


def test_objects_with_no_partner(cli, against):
    objects = [*cluster()[1:], live("Deployment", "shop", "dev"), live("Deployment", "shop", "qa")]
    report = against([one for one in objects if one["kind"] != "ConfigMap"])
    assert report.rows("documents", "doc_id", "presence = 'silent'") == [("ConfigMap/prod/shop",)]
    assert report.rows("rejects", "doc_id, reason") == [("Deployment//shop", "invalid_record")]
    flags = "--target", "deploy", "--observed", "live.json", "--preset", "kubernetes"
    outcome = cli("run", *flags, "--out", "report", "--json")
    assert "left out     3 live objects with no manifest" in outcome.err
    assert outcome.json["left_out"] == 3


def test_an_error_of_the_server_is_a_reject(against):
    status = write("error.json", '{"kind": "Status", "metadata": {}, "code": 403}')
    against(cluster(), observed=["live.json", status])
    assert query("SELECT source FROM rejects") == [("error.json",)]


def test_an_object_is_not_compared_with_itself(run):
    file = write("live.json", json.dumps(cluster()))
    with pytest.raises(pipeline.UsageError, match="give the manifests as --target"):
        run(inputs=file, preset="kubernetes")
    with pytest.raises(pipeline.UsageError, match="nothing could deviate"):
        run(target=file, observed=file, preset="kubernetes")


@pytest.mark.parametrize("name", ["aws-shadow", "azure-twin", "ditto", "kubernetes"])
def test_a_presets_rules_are_a_file_that_can_be_printed(cli, name):
    rules = write("preset.yaml", cli("preset", name).out)
    assert "members" in rules.read_text()
    assert cli("explain", rules, "/spec/replicas").code == 0
