"""Builds the images with buildah, pulling none: a small Debian stands in for the Python base image."""

import json
import os
import resource
import shutil
import ssl
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.cluster import earlier
from tests.cluster.node.layout import DEBIAN, HERE, HOME, PACKAGES, ROOT
from tests.lab.models import PARAMETERS, RECIPES, store
from tests.lab.ollama import copy_models
from tests.lab.tools import BIN, GROUPS, build_once, install, program, say

BUILD = HOME / "build"
POLICY = f"--signature-policy={BUILD / 'policy.json'}"
BASE = "localhost/corral-test-base:bookworm"
MODELS = ("smol", "smol-tools", "minilm")

_BASE_FILE = """
FROM scratch
COPY . /
ENV PATH=/usr/local/bin:/usr/local/sbin:/usr/bin:/usr/sbin
"""
_PAUSE_FILE = """
FROM scratch
COPY catatonit /pause
ENTRYPOINT ["/pause", "-P"]
"""
_OLLAMA_FILE = f"""
FROM {BASE}
COPY --chown=10001:10001 . /ollama
ENV PATH=/ollama/bin:$PATH HOME=/tmp OLLAMA_HOST=0.0.0.0 OLLAMA_MODELS=/ollama/models OLLAMA_NO_CLOUD=1
USER 10001:10001
"""
# As in valkey/valkey: sh, valkey-server on the PATH, and root as the user unless the Pod names one.
_VALKEY_FILE = f"""
FROM {BASE}
COPY . /valkey
ENV PATH=/valkey/bin:$PATH
WORKDIR /data
"""


@dataclass(frozen=True)
class Image:
    """`name` is tagged with a hash of the content, so a cluster never runs an older build in its place."""

    name: str
    archive: Path


def prepare():
    """Fetches what the builds need, and makes the base image."""
    subprocess.run([HERE / "fetch-debian.sh", DEBIAN], check=True)
    (BUILD / "tmp").mkdir(parents=True, exist_ok=True)
    (BUILD / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    helpers = json.dumps([str(PACKAGES / "usr/lib/podman")])
    networks = json.dumps(str(BUILD / "networks"))
    (BUILD / "containers.conf").write_text(
        f"[engine]\nhelper_binaries_dir = {helpers}\n[network]\nnetwork_config_dir = {networks}\n"
    )

    def build(folder):
        folder.mkdir()
        _build(folder, _BASE_FILE, DEBIAN / "base", f"--tag={BASE}")

    build_once(BUILD / "base", _BASE_FILE, build)


def pause():
    def fill(context):
        shutil.copy(PACKAGES / "usr/bin/catatonit", context)

    return _helper_image("pause", _PAUSE_FILE, fill)


def ollama():
    def fill(context):
        shutil.copytree(install("ollama"), context, symlinks=True, dirs_exist_ok=True)
        copy_models(MODELS, store(), context / "models")

    return _helper_image("ollama", _OLLAMA_FILE, fill, GROUPS["ollama"], MODELS, RECIPES, PARAMETERS)


def valkey():
    def fill(context):
        shutil.copytree(install("valkey"), context, symlinks=True, dirs_exist_ok=True)

    return _helper_image("valkey", _VALKEY_FILE, fill, GROUPS["valkey"])


def corral():
    """The project's own Dockerfile, as it stands in the checkout."""
    say("Building the image from the Dockerfile")
    folder = BUILD / "corral"
    folder.mkdir(exist_ok=True)
    _build_corral(folder, ROOT)
    return _save("corral", folder)


def earlier_corral():
    """The earlier release, from its own Dockerfile and pins."""
    source = earlier.unpack()

    def build(folder):
        say("Building the image of the earlier release")
        folder.mkdir()
        _build_corral(folder, source)

    return _save("corral", build_once(BUILD / "earlier", repr((_BASE_FILE, earlier.COMMIT)), build))


def _build_corral(folder, source):
    options = ["--layers", f"--build-arg=BASE={BASE}"]
    # pip trusts, during the build only, what this machine trusts: it may be behind a TLS proxy.
    if bundle := ssl.get_default_verify_paths().cafile:
        options.append(f"--volume={Path(bundle).resolve()}:/etc/ssl/certs/ca-certificates.crt:ro")
    _build(folder, (source / "Dockerfile").read_text(), source, *options)


def _helper_image(name, dockerfile, fill, *inputs):
    def build(folder):
        say(f"Building the {name} image")
        context = folder / "context"
        context.mkdir(parents=True)
        fill(context)
        _build(folder, dockerfile, context)
        shutil.rmtree(context)

    folder = build_once(BUILD / name, repr((_BASE_FILE, dockerfile, inputs)), build)
    return _save(f"corral-test-{name}", folder)


def _build(folder, dockerfile, context, *options):
    (folder / "Dockerfile").write_text(dockerfile)
    # Left to itself, buildah raises these limits, which takes CAP_SYS_RESOURCE.
    limits = {"nproc": resource.RLIMIT_NPROC, "nofile": resource.RLIMIT_NOFILE}
    ulimits = ["--ulimit={0}={1}:{1}".format(name, resource.getrlimit(n)[1]) for name, n in limits.items()]
    files = [f"--file={folder / 'Dockerfile'}", f"--iidfile={folder / 'id'}"]
    plain = ["--pull=never", "--isolation=chroot", "--network=host"]
    _buildah("build", POLICY, *files, *plain, *ulimits, *options, context)


def _save(repository, folder):
    identifier = (folder / "id").read_text().removeprefix("sha256:")
    image = Image(f"localhost/{repository}:id-{identifier[:12]}", folder / f"{identifier[:12]}.tar")
    if not image.archive.exists():
        for older in folder.glob("*.tar"):
            older.unlink()
        unfinished = folder / "unfinished.tar"
        _buildah("push", POLICY, identifier, f"docker-archive:{unfinished.relative_to(ROOT)}:{image.name}")
        unfinished.rename(image.archive)
    return image


def _buildah(*arguments):
    storage = [f"--root={BUILD / 'storage'}", f"--runroot={BUILD / 'run'}", "--storage-driver=overlay"]
    isolated = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", HERE / "buildah.sh"]
    settings = {"TMPDIR": BUILD / "tmp", "CONTAINERS_CONF": BUILD / "containers.conf"}
    settings["PATH"] = f"{BIN}:{os.environ['PATH']}"
    log = BUILD / "buildah.log"
    with log.open("w") as output:
        result = subprocess.run(
            [*isolated, program("buildah"), *storage, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=ROOT,
            env={**os.environ, **settings},
        )
    if result.returncode:
        raise SystemExit(f"{log.read_text()}\nbuildah {arguments[0]} failed")
