import json

import httpx
import pytest
import yaml

from corral_gateway.config.files import FileSource
from corral_gateway.config.settings import Settings
from corral_pool.sealing import CHALLENGE_HEADER, Seal, new_seal_key
from corral_pool.snapshot import Endpoint, Key, Server, Snapshot, hash_key
from tests.gateway.pools import bearer, endpoint, key_of, route, served_by
from tests.lab.corral import COMMANDS, Gateway
from tests.lab.fake_ollama import Script
from tests.lab.processes import CommandError, free_port, run, wait_for


def test_a_reload_changes_answers_and_cuts_no_stream(fake, serve):
    old, new = fake(script=Script(tokens=40, pause=0.1)), fake(models=["n:latest"])
    pool = serve(endpoint("old", old), endpoint("new", new), route("chat", "m"))
    with pool.stream("chat") as running:
        pool.change(endpoint("new", new), route("chat", "n"))
        assert served_by(pool.chat("chat")) == "new"
        assert json.loads(list(running.iter_lines())[-1])["eval_count"] == 40
    assert 'ollama_endpoint="old"' not in pool.metrics()
    assert pool.metric("corral_tokens_total", type="completion") == 43


@pytest.mark.parametrize("broken", ["kind: [", ""])
def test_a_bad_file_leaves_the_last_good_config(fake, serve, broken):
    pool = serve(endpoint("a", fake()))
    pool.file.write_text(broken)
    wait_for(lambda: "Keeping the last good config" in pool.log(), "the complaint")
    assert pool.chat().status_code == 200


def test_check_names_the_file_resource_and_field(tmp_path):
    file = tmp_path / "pool.yaml"
    file.write_text(yaml.safe_dump(endpoint("gpu", "http://127.0.0.1:1")))
    assert "Endpoints: 1" in run([COMMANDS / "corral", "check", "-f", file])
    file.write_text(yaml.safe_dump(route("chat", "m", alias=["x"])))
    with pytest.raises(CommandError) as failed:
        run([COMMANDS / "corral", "check", "-f", file])
    assert f"{file}: ModelRoute/chat: spec.alias" in failed.value.stderr


def test_max_context_is_for_the_servers_of_the_command_line(tmp_path):
    file, applied = tmp_path / "pool.yaml", []
    file.write_text(yaml.safe_dump(endpoint("in-file", "http://127.0.0.1:1")))
    FileSource(Settings(endpoints=("127.0.0.1:2",), files=(file,), max_context=8192), applied.append)
    assert {e.name: e.max_context for e in applied[0].endpoints} == {"127-0-0-1-2": 8192, "in-file": None}
    with pytest.raises(CommandError, match="--max-context needs --endpoint"):
        run([COMMANDS / "corral", "serve", "-f", file, "--max-context", "8192"], timeout=30)


def test_the_start_shows_the_url_and_each_servers_state(fake, tmp_path):
    up, down = fake(), f"127.0.0.1:{free_port()}"
    with Gateway(tmp_path, "--endpoint", up.url, "--endpoint", down) as gateway:
        wait_for(lambda: "OLLAMA_HOST" in gateway.log(), "the hint")
        assert f"Give clients this URL: {gateway.url}" in gateway.log()
        assert f"up    {up.url}" in gateway.log()
        assert f"down  http://{down}  connection refused" in gateway.log()
    assert gateway.returncode == 0


def test_a_gateway_under_an_operator_takes_only_sealed_and_later_snapshots(fake, tmp_path):
    seal_key = new_seal_key()
    (tmp_path / "seal-key").write_bytes(seal_key)
    seal, stranger = Seal(seal_key), Seal(new_seal_key())
    servers = (Server(name="s", url=fake().url),)
    keys = (Key(name="ann", sha256=hash_key(key_of("ann").encode())),)
    snapshot = Snapshot(revision=5, endpoints=(Endpoint(name="a", servers=servers),), keys=keys)
    flags = ["--seal-key-file", tmp_path / "seal-key", "--snapshot-file", tmp_path / "snapshot"]
    with (
        Gateway(tmp_path, *flags) as gateway,
        httpx.Client(base_url=gateway.admin_url, trust_env=False) as admin,
    ):

        def push(sealer, pushed):
            return admin.put("/config", content=sealer.seal_snapshot(pushed)).status_code

        assert admin.get("/readyz").status_code == 503
        assert admin.get(f"{gateway.url}/api/tags").status_code == 401
        assert push(stranger, snapshot) == 403
        assert push(seal, snapshot) == push(seal, snapshot) == 204
        assert push(seal, Snapshot(revision=4)) == push(seal, Snapshot(revision=5)) == 409
        wait_for(lambda: admin.get("/readyz").is_success, "readiness")
        assert "m:latest" in admin.get(f"{gateway.url}/api/tags", headers=bearer("ann")).text

        challenge = seal.new_challenge()
        report = seal.open_report(
            admin.get("/status", headers={CHALLENGE_HEADER: challenge}).content, challenge
        )
        assert (report.revision, report.digest, report.servers[0].health) == (5, snapshot.digest(), "up")
        assert admin.get("/status", headers={CHALLENGE_HEADER: stranger.new_challenge()}).status_code == 403

        (tmp_path / "snapshot").write_bytes(seal.seal_snapshot(Snapshot(revision=6)))
        wait_for(lambda: gateway.metric("corral_config_revision") == 6, "the file to be reread")
        assert admin.get(f"{gateway.url}/api/tags", headers=bearer("ann")).status_code == 401


def test_a_renamed_endpoint_serves_before_its_first_probe(fake, serve):
    server = fake()
    pool = serve(endpoint("old", server))
    server.frozen = True
    pool.change(endpoint("new", server))
    assert "m:latest" in pool.http.get("/api/tags").text


def test_other_files_in_a_folder_do_not_hold_up_a_reload(fake, tmp_path):
    server, file = fake(), tmp_path / "pool.yaml"
    file.write_text(yaml.safe_dump(endpoint("a", server)))
    (tmp_path / "config.json").write_text('{"api": {"auth_token": "token"}}')
    with Gateway(tmp_path, "-f", tmp_path) as gateway, (tmp_path / "busy.log").open("a") as busy:
        file.write_text(yaml.safe_dump(endpoint("b", server)))

        def reloaded():
            print("noise", file=busy, flush=True)
            return gateway.metric("corral_config_revision") == 2

        wait_for(reloaded, "the reload")
