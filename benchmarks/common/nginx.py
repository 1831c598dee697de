"""nginx as a streaming proxy: one worker, kept-alive upstream connections, no access log."""

import grp
import os
import pwd
from collections.abc import Sequence
from pathlib import Path

from tests.lab.processes import Process, answers, free_port
from tests.lab.tools import install

_CONFIG = """\
daemon off;
user {user} {group};
pid nginx.pid;
worker_processes 1;
events {{ worker_connections 4096; }}
http {{
  access_log off;
  keepalive_requests 1000000;
  {temporary}
  upstream pool {{ {servers} keepalive 256; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=2048;
    location = /ready {{ return 200; }}
    location / {{
      proxy_pass http://pool;
      proxy_http_version 1.1;
      proxy_set_header Connection "";
      proxy_set_header Host 127.0.0.1;
      proxy_buffering off;
      client_body_buffer_size 1m;
      proxy_next_upstream error timeout http_500 http_502 http_503 non_idempotent;
    }}
  }}
}}
"""


class Nginx(Process):
    def __init__(self, workdir: Path, servers: Sequence[str]) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        home = workdir / f"nginx-{self.port}"
        home.mkdir()
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        config = _CONFIG.format(
            port=self.port,
            user=pwd.getpwuid(os.geteuid()).pw_name,
            group=grp.getgrgid(os.getegid()).gr_name,
            temporary=" ".join(f"{kind}_temp_path {kind};" for kind in kinds),
            servers=" ".join(f"server {url.removeprefix('http://')};" for url in servers),
        )
        (home / "nginx.conf").write_text(config + "error_log stderr;\n")
        program = install("nginx") / "sbin" / "nginx"
        super().__init__([program, "-p", home, "-c", "nginx.conf", "-e", "stderr"], home / "nginx.log")

    def ready(self) -> bool:
        return answers(f"{self.url}/ready")
