"""Stand-ins on loopback for a file server, the Hugging Face hub and W&B."""

import gzip
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Server:
    """Records each request, and responds with `handle(path, body)`: (status, content, headers)."""

    def __init__(self):
        owner = self
        self.requests = []
        self.closing = threading.Event()

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if self.headers.get("Content-Encoding") == "gzip":
                    body = gzip.decompress(body)
                path = unquote(urlsplit(self.path).path)
                owner.requests.append((self.command, path, body))
                status, content, headers = owner.handle(path, body)
                content = content if isinstance(content, bytes) else json.dumps(content).encode()
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(content)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(content)

            do_GET = do_HEAD = do_POST = do_PUT = respond

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._http.handle_error = lambda *_: None  # a client that gave up
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._http.shutdown()
        self._http.server_close()


class Files(Server):
    """Serves `files`, a dict of contents by path."""

    def __init__(self, files):
        super().__init__()
        self.files = files

    def handle(self, path, body):
        return (200, self.files[path], {}) if path in self.files else (404, b"", {})


class Hub(Files):
    """One repository, owner/name, as a data set and as a model. Other `files` are a new commit."""

    card = None

    @property
    def commit(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()

    def handle(self, path, body):
        if re.fullmatch(rf"/api/datasets/owner/name/revision/(main|{self.commit})", path):
            siblings = [{"rfilename": name, "size": len(raw)} for name, raw in self.files.items()]
            info = {"id": "owner/name", "sha": self.commit, "siblings": siblings}
            return 200, info | {"cardData": self.card}, {}
        name = re.sub(rf"(/datasets)?/owner/name/resolve/(main|{self.commit})/", "", path)
        if name not in self.files:
            code = "RepoNotFound" if name == path else "EntryNotFound"
            return 404, b"", {"X-Error-Code": code, "X-Repo-Commit": self.commit}
        tag = hashlib.sha1(self.files[name]).hexdigest()
        return 200, self.files[name], {"X-Repo-Commit": self.commit, "ETag": f'"{tag}"'}


class Wandb(Server):
    """`fault` is None, a status for every response, or "silent" from the first metrics on."""

    def __init__(self, fault=None):
        super().__init__()
        self.fault = fault
        self.is_silent = False
        self.runs = {}
        self.history = {}
        self.summaries = {}
        self.views = {}

    @property
    def env(self):
        return {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "k" * 40, "WANDB_MODE": "online"}

    def handle(self, path, body):
        self.is_silent |= self.fault == "silent" and path.endswith("file_stream")
        if self.is_silent:
            self.closing.wait(200)
        if isinstance(self.fault, int):
            return self.fault, {"errors": [{"message": "refused"}]}, {}
        if path.endswith("file_stream"):
            self.record_metrics(path.split("/")[-2], json.loads(body).get("files", {}))
        if path != "/graphql":
            return 200, {}, {}
        request = json.loads(body)
        operation = re.search(r"(?:query|mutation)\s+(\w+)", request["query"])[1]
        return 200, {"data": self.graphql(operation, request.get("variables") or {})}, {}

    def record_metrics(self, run, files):
        """Store the summary and the history lines that a run has streamed."""
        for line in files.get("wandb-summary.json", {}).get("content", []):
            self.summaries[run] = json.loads(line)
        lines = files.get("wandb-history.jsonl", {}).get("content", [])
        self.history.setdefault(run, []).extend(json.loads(line) for line in lines)

    def graphql(self, operation, variables):
        """Return the data with which W&B would respond to a GraphQL operation."""
        project = {
            "id": "p",
            "name": variables.get("project"),
            "entity": {"id": "e", "name": "team"},
        }
        if operation == "UpsertBucket":
            name = variables.get("name") or variables["id"]
            self.runs.setdefault(name, {}).update({k: v for k, v in variables.items() if v})
            project["name"] = self.runs[name]["project"]
            bucket = {"id": name, "name": name, "project": project, "historyLineCount": 0}
            return {"upsertBucket": {"bucket": bucket, "serverSettings": {"serverMessages": []}}}
        if operation == "RunResumeStatus":
            return {"model": project | {"bucket": self.resume_status(variables["name"])}}
        if operation == "CreateRunFiles":
            files = [
                {"name": name, "uploadUrl": f"{self.url}/up/{name}"} for name in variables["files"]
            ]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        if operation == "ArtifactType":
            return {"project": None}
        if operation == "CreateArtifact":
            artifact = {"id": "a", "digest": "d", "state": "COMMITTED", "artifactSequence": {}}
            return {"createArtifact": {"artifact": artifact}}
        if operation == "View":
            views = [view for view in self.views.values() if view["name"] == variables["viewName"]]
            return {"project": {"allViews": {"edges": [{"node": view} for view in views]}}}
        if operation == "UpsertView2":
            id = variables.get("id") or f"view-{len(self.views)}"
            self.views[id] = variables | {"id": id}
            return {"upsertView": {"view": {"id": id, "name": variables["name"]}, "inserted": True}}
        viewer = {"id": "u", "entity": "team", "username": "user", "teams": {"edges": []}}
        return {"viewer": viewer | {"flags": "{}"}, "serverInfo": {"features": []}}

    def resume_status(self, name):
        """Return what W&B knows of a run that may be resumed, or None if it has no history."""
        if not (history := self.history.get(name)):
            return None
        return {
            "id": name,
            "name": name,
            "config": self.runs[name]["config"],
            "historyLineCount": len(history),
            "eventsLineCount": 0,
            "logLineCount": 0,
            "historyTail": json.dumps([json.dumps(history[-1])]),
            "eventsTail": "[]",
            "summaryMetrics": json.dumps(self.summaries.get(name, {})),
            "tags": [],
            "wandbConfig": '{"t": 1}',
        }

    def has_step(self, step):
        return any(row["step"] == step for rows in [*self.history.values()] for row in rows)

    def config(self, name):
        return {key: entry["value"] for key, entry in json.loads(self.runs[name]["config"]).items()}
