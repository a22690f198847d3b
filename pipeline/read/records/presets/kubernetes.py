"""Kubernetes: manifests, and what `kubectl get` prints. Most of it is in `kubernetes.yaml`."""

from base64 import b64encode

from pipeline.read.layout import Envelope
from pipeline.read.records import raw
from pipeline.read.records.presets.preset import Preset, Twin
from pipeline.read.records.raw import Members, id_text, members_of
from pipeline.support.errors import RecordError
from pipeline.syntax.json_text import encode

_LAST_APPLIED = ("metadata", "annotations", "kubectl.kubernetes.io/last-applied-configuration")
"""This annotation repeats the whole object, secrets included, so not even a label may reach it."""
_CLUSTER_IP = ("spec", "clusterIP")
"""Helm charts leave this field empty, and the server then picks an address."""


def _name(resource: Members) -> str | None:
    metadata = members_of(resource.get("metadata"), "metadata")
    parts = (resource.get("kind"), metadata.get("namespace"), metadata.get("name"))
    kind, namespace, name = (None if raw.is_absent(at) else id_text(at, "a name") for at in parts)
    return f"{kind}/{namespace or ''}/{name}" if kind and name else None


def _twins(resource: Members) -> list[Twin]:
    if b"kustomize.config.k8s.io/" in bytes(resource.get("apiVersion", b"")):
        return []
    if _name(resource) is None:
        raise RecordError("invalid_record", "the record has no kind, or no name in its metadata")
    raw.remove(resource, _LAST_APPLIED)
    if raw.scalar_text(resource["kind"]) == "Secret":
        _mark_secrets(resource)
    if bytes(raw.at(resource, _CLUSTER_IP) or b"") == b'""':
        raw.remove(resource, _CLUSTER_IP)
    return [Twin(document := encode(resource), document)]


def _mark_secrets(secret: Members) -> None:
    """Wraps a Secret's values in `secret="..."`, which is masked wherever it stands.

    No path pattern would do, as a ConfigMap has `data` too. The annotations are wrapped as well, as
    other tools than kubectl keep copies in theirs.
    """
    data = {key: "".join(text.split()) for key, text in _texts(secret, "data").items()}
    for key, text in _texts(secret, "stringData").items():
        data[key] = b64encode(text.encode()).decode()
    secret.pop("stringData", None)
    secret["data"] = _wrap_as_secrets(data)
    metadata = members_of(secret["metadata"], "metadata")
    if annotations := _texts(metadata, "annotations"):
        secret["metadata"] = encode(metadata | {"annotations": _wrap_as_secrets(annotations)})


def _texts(members: Members, name: str) -> dict[str, str]:
    values = members_of(members.get(name), name).items()
    return {key: "" if raw.is_absent(value) else raw.scalar_text(value) for key, value in values}


def _wrap_as_secrets(texts: dict[str, str]) -> raw.Value:
    return encode({key: f'secret="{text}"' for key, text in texts.items()})


PRESET = Preset(
    name_of=_name,
    twins_of=_twins,
    bodies=("kind",),
    ids=(),
    details=(),
    envelope=Envelope(("items",), is_optional=True),
    yaml="1.1",
    has_manifests=True,
)
