import json
import os
import signal

import pytest

from tests.gateway.pools import bearer, endpoint, key, key_of
from tests.lab.corral import COMMANDS
from tests.lab.processes import Process, free_port


@pytest.mark.slow
def test_it_shows_the_pool_to_an_admin_and_tells_others_why_not(fake, serve, status):
    pool = serve(endpoint("a", fake()), key("boss", admin="true"), key("ann"))
    pool.chat(headers=bearer("ann"))
    shown = status(CORRAL_ADMIN_URL=pool.admin_url, CORRAL_ADMIN_KEY=key_of("boss")).stdout
    assert "No problems" in shown
    assert ["ann", "14", "1", "0"] in [line.split() for line in shown.splitlines()]
    said = status("--admin-url", pool.admin_url, "--admin-key", key_of("boss"), "--json").stdout
    assert json.loads(said)["latest"][0]["caller"] == "ann"

    for url, given, error in [
        (pool.admin_url, "", "set CORRAL_ADMIN_KEY"),
        (pool.admin_url, key_of("nobody"), "does not know this key"),
        (pool.admin_url, key_of("ann"), "needs an admin key"),
        (pool.admin_url, key_of("boss") + "\nx", "line break"),
        (pool.url, key_of("boss"), "Is it the admin port"),
    ]:
        result = status("--admin-url", url, CORRAL_ADMIN_KEY=given)
        assert (result.returncode, result.stdout) == (1, "")
        assert error in result.stderr
        assert key_of("") not in result.stderr


@pytest.mark.parametrize(
    ("url", "error"),
    [
        ("http://127.0.0.1:{}", "does not answer"),
        ("127.0.0.1:{}", "takes a URL"),
        ("http://x:SECRET@127.0.0.1:{}", "takes no credentials"),
    ],
)
def test_a_wrong_address_gets_one_line(status, url, error):
    result = status("--admin-url", url.format(free_port()))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert error in line
    assert "SECRET" not in line


def test_control_characters_and_markup_in_a_name_stay_text(listing, serve, status):
    name = "[/red]\x1b[2j\x9b\u202e"
    pool = serve(endpoint("a", listing(name), protocol="OpenAI"))
    shown = status("--admin-url", pool.admin_url).stdout
    said = status("--admin-url", pool.admin_url, "--json").stdout
    assert r"[/red]\x1b[2j\x9b\u202e" in shown
    assert name in json.loads(said)["servers"][0]["models"][0]
    assert not set("\x1b\x9b\u202e") & set(shown + said)


@pytest.mark.parametrize(("flags", "env"), [(["--json"], {}), ([], {"TTY_COMPATIBLE": "1", "TERM": "xterm"})])
@pytest.mark.slow
def test_watching_outlasts_the_gateway_and_ends_on_an_interrupt(fake, serve, tmp_path, flags, env):
    server = fake()
    pool = serve(endpoint("a", server))
    command = [COMMANDS / "corral", "status", "--watch", "--admin-url", pool.admin_url, *flags]
    with Process(command, tmp_path / "watch.log", env) as watch:
        watch.wait_for(lambda: "m:latest" in watch.log() or "No problems" in watch.log(), "a reading")
        pool.kill()
        watch.wait_for(lambda: "does not answer" in watch.log(), "the warning")
        server.stop()
        pool.start()
        watch.wait_for(lambda: "is down" in watch.log(), "a new reading")
        os.kill(watch.pid, signal.SIGINT)
        assert watch.wait() == 0
