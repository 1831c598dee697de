"""`corral serve -f DIR`, while its files are broken, mended, appended to and swapped."""

import contextlib
import os
import shlex
import subprocess
import threading

import httpx
import pytest
import yaml

from tests.gateway.pools import HELLO, bearer, endpoint, key, route, served_by
from tests.lab.corral import COMMANDS, Gateway
from tests.lab.processes import wait_for


class Folder(Gateway):
    """A gateway on a folder of manifests."""

    def __init__(self, workdir, *args):
        super().__init__(workdir, "-f", workdir / "pool", "--no-sessions", *args)

    def chat(self, headers=None, model="m"):
        body = {"model": model, "messages": HELLO}
        return httpx.post(f"{self.url}/api/chat", json=body, headers=headers, trust_env=False, verify=False)

    def admits(self, name):
        return self.chat(bearer(name)).status_code != 401

    def problems(self):
        reply = httpx.get(f"{self.admin_url}/status", headers=bearer("root"), trust_env=False, verify=False)
        return reply.json()["problems"]


def write(file, *manifests):
    file.write_text(yaml.safe_dump_all(manifests))


def soon(check, what):
    wait_for(check, what, timeout=10)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pool").mkdir()
    write(tmp_path / "pool/root.yaml", key("root", admin="true"))
    return tmp_path / "pool"


def test_a_broken_file_holds_up_no_other(fake, folder):
    first, second = fake(), fake()
    servers, routes = folder / "servers.yaml", folder / "routes.yaml"
    write(servers, endpoint("a", first), endpoint("b", second, priority=1))
    write(routes, route("chat", "m"))
    write(folder / "ann.yaml", key("ann"))
    with Folder(folder.parent) as gateway:
        assert gateway.admits("ann")
        routes.write_text("kind: Secret\nstringData: {key: *hunter2}\n")
        soon(lambda: "Keeping the last good config" in gateway.log(), "the complaint")
        (folder / "ann.yaml").unlink()
        write(servers, endpoint("a", first, drain=True), endpoint("b", second, priority=1))
        soon(lambda: not gateway.admits("ann"), "the revocation")
        soon(lambda: served_by(gateway.chat(bearer("root"), "chat")) == "b", "the drain")

        [problem] = gateway.problems()
        assert problem.startswith(f"Changes to {routes} are not in use: line 2, column 19: ")
        assert gateway.metric("corral_config_errors", file=str(routes)) == 1
        assert "hunter2" not in problem + gateway.log() + gateway.metrics()

        write(routes, route("talk", "m"))
        soon(lambda: gateway.chat(bearer("root"), "talk").is_success, "the mended file")
        assert (gateway.problems(), gateway.metric("corral_config_errors")) == ([], 0)


def test_a_config_map_is_followed_through_a_swap_with_a_broken_file(fake, folder):
    def swap(version, **files):
        (folder / version).mkdir()
        for name, manifest in files.items():
            write(folder / version / f"{name}.yaml", manifest)
            with contextlib.suppress(FileExistsError):
                (folder / f"{name}.yaml").symlink_to(f"..data/{name}.yaml")
        (folder / "..new").symlink_to(version)
        (folder / "..new").rename(folder / "..data")

    server = endpoint("a", fake())
    swap("..1", servers=server, routes=route("chat", "m"), ann=key("ann"))
    with Folder(folder.parent) as gateway:
        swap("..2", servers=server, routes=route("chat", "m", alias=[]), bob=key("bob"))
        soon(lambda: gateway.admits("bob") and not gateway.admits("ann"), "the swap")
        assert gateway.chat(bearer("bob"), "chat").is_success
        (folder / "ann.yaml").unlink()  # the kubelet removes the link last
        soon(lambda: gateway.metric("corral_config_errors") == 1, "only the routes to be named")
        assert "routes.yaml are not in use: ModelRoute/chat: spec.alias" in gateway.problems()[0]


def test_no_odd_file_delays_a_revocation(fake, folder):
    write(folder / "servers.yaml", endpoint("a", fake()))
    write(folder / "ann.yaml", key("ann"))
    done = threading.Event()

    def keep_writing():
        with (folder / "busy.yaml").open("a") as busy:
            while not done.wait(0.05):
                print("# more", file=busy, flush=True)

    with Folder(folder.parent) as gateway:
        os.mkfifo(folder / "pipe.yaml")
        (folder / "loop.yaml").symlink_to("loop.yaml")
        (folder / os.fsdecode(b"caf\xe9.yaml")).write_text("[")
        threading.Thread(target=keep_writing).start()
        try:
            (folder / "ann.yaml").unlink()
            soon(lambda: not gateway.admits("ann"), "the revocation")
            soon(lambda: len(gateway.problems()) == 3, "the loop, the bad name and the busy file")
        finally:
            done.set()
            with contextlib.suppress(OSError):  # frees a gateway that is stuck on the pipe
                os.close(os.open(folder / "pipe.yaml", os.O_WRONLY | os.O_NONBLOCK))
        soon(lambda: gateway.metric("corral_config_errors") == 2, "the busy file to come to rest")


def test_keys_from_a_pipe_outlive_a_reload(fake, folder):
    server, pipe = fake(), folder.parent / "decrypted"
    write(folder / "servers.yaml", endpoint("a", server))
    os.mkfifo(pipe)
    threading.Thread(target=write, args=(pipe, key("ann")), daemon=True).start()
    with Folder(folder.parent, "-f", pipe) as gateway:
        write(folder / "servers.yaml", endpoint("b", server))
        soon(lambda: served_by(gateway.chat(bearer("ann"))) == "b", "the reload")
        assert gateway.problems() == []


def test_a_pool_stays_closed_when_its_last_key_goes_beside_a_broken_file(fake, folder):
    write(folder / "servers.yaml", endpoint("a", fake()))
    with Folder(folder.parent) as gateway:
        (folder / "servers.yaml").write_text("[")
        (folder / "root.yaml").unlink()
        soon(lambda: not gateway.admits("root"), "the revocation")
        assert gateway.chat().status_code == 401


@pytest.mark.parametrize("ending", ["", "\n", "\n# a comment", "\n---\n"])
def test_new_keys_can_be_appended_to_a_file(ending, tmp_path):
    file = tmp_path / "keys.yaml"
    file.write_text(yaml.safe_dump(key("ann")).rstrip() + ending)
    corral = shlex.quote(str(COMMANDS / "corral"))
    script = f"for name in a b; do {corral} key create $name >> keys.yaml; done; {corral} check -f keys.yaml"
    checked = subprocess.run(["sh", "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert checked.stdout == "OK. Endpoints: 0, routes: 0, keys: 3\n"
