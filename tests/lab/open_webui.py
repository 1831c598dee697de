"""A real Open WebUI, driven by the HTTP API that its pages use. It can reach only loopback."""

import json
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import httpx

from tests.lab.processes import Process, answers, confined, free_port
from tests.lab.tools import open_webui

_PASSWORD = "a-password-of-the-lab"
_PATIENCE = 240
_CHUNKS = """
    SELECT string_value FROM embedding_metadata JOIN embeddings USING (id)
    JOIN segments ON segments.id = segment_id JOIN collections ON collections.id = segments.collection
    WHERE key = 'chroma:document' AND collections.name = ?
"""


class OpenWebUI(Process):
    def __init__(self, workdir: Path, env: Mapping[str, str]) -> None:
        port, home = free_port(), workdir / "open-webui"
        self.url = f"http://127.0.0.1:{port}"
        (home / "static").mkdir(parents=True)
        settings = {
            "HOME": str(home),
            "DATA_DIR": str(home),
            "STATIC_DIR": str(home / "static"),  # or it would write into its install
            "WEBUI_SECRET_KEY": "a-secret-of-the-lab-that-is-long-enough",
            "OFFLINE_MODE": "true",
            "ENABLE_VERSION_UPDATE_CHECK": "false",
            "BYPASS_MODEL_ACCESS_CONTROL": "true",  # or an admin would have to share each model
        }
        command = [open_webui(), "serve", "--host", "127.0.0.1", "--port", str(port)]
        super().__init__(confined(command, {**settings, **env}), home / "open-webui.log", cwd=home)
        self._admin: Account | None = None
        self._vector_db = home / "vector_db/chroma.sqlite3"

    def ready(self) -> bool:
        return answers(f"{self.url}/health")

    def add_account(self, name: str) -> "Account":
        """An ordinary user, whom the admin adds. Whoever signs up first is the admin."""
        if self._admin is None:
            self._admin = self._register(Account(self.url, "", ""), "signup", "admin")
        return self._register(self._admin, "add", name)

    def stored_chunks(self, collection: str) -> list[str]:
        """Reads Chroma's own file, as its search is approximate and can miss a chunk."""
        with closing(sqlite3.connect(f"{self._vector_db.as_uri()}?mode=ro", uri=True)) as database:
            return [text for (text,) in database.execute(_CHUNKS, (collection,))]

    def _register(self, by: "Account", action: str, name: str) -> "Account":
        fields = {"name": name, "email": f"{name}@example.com", "password": _PASSWORD, "role": "user"}
        reply = by.post(f"/api/v1/auths/{action}", json=fields).raise_for_status()
        return Account(self.url, fields["email"], reply.json()["token"])


class Account:
    def __init__(self, url: str, email: str, token: str) -> None:
        self.email = email
        self._url = url
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def post(self, path: str, **options) -> httpx.Response:
        return self._request("POST", path, **options)

    def chat(self, model: str, text: str) -> httpx.Response:
        messages = [{"role": "user", "content": text}]
        return self.post("/api/chat/completions", json={"model": model, "messages": messages, "stream": True})

    def upload(self, text: str) -> str:
        """Has a file split and embedded, and returns the name of its collection."""
        file = {"file": ("notes.txt", text, "text/plain")}
        reply = self.post("/api/v1/files/?process_in_background=false", files=file).raise_for_status()
        stored = self._request("GET", f"/api/v1/files/{reply.json()['id']}").json()
        assert stored["data"]["status"] == "completed", stored["data"].get("error")
        return stored["meta"]["collection_name"]

    def search(self, collection: str, query: str) -> list[str]:
        fields = {"collection_name": collection, "query": query, "k": 1}
        return self.post("/api/v1/retrieval/query/doc", json=fields).raise_for_status().json()["documents"][0]

    def _request(self, method: str, path: str, **options) -> httpx.Response:
        options |= {"headers": self._headers, "timeout": _PATIENCE, "trust_env": False, "verify": False}
        return httpx.request(method, self._url + path, **options)


def answer_of(reply: httpx.Response) -> str:
    """The text of a chat's stream."""
    assert reply.is_success, reply.text
    events = [json.loads(line[5:]) for line in reply.text.splitlines() if line.startswith("data: {")]
    return "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])
