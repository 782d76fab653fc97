"""As much of Cloud Storage's JSON API as gcsfs and TensorStore use, in memory and on loopback."""

import itertools
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

NAME = "bucket"
TIME = "2026-01-01T00:00:00.000Z"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, headers = self.route(unquote(url.path), query, body)
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def route(self, path, query, body):
        objects, (_, is_ours, rest) = self.server.objects, path.partition(f"/b/{NAME}")
        name = query.get("name") or rest.removeprefix("/o/")
        if path.startswith("/batch"):
            return self.delete_many(body.decode())
        if not is_ours:
            return 404, {"error": {"code": 404, "message": "Not found"}}, {}
        if not rest.startswith("/o"):
            return 200, {"name": NAME, "kind": "storage#bucket"}, {}
        if rest in ("/o", "/o/") and self.command == "GET":
            return 200, self.listing(query.get("prefix", ""), query.get("delimiter")), {}
        generation = str(objects.get(name, (0,))[0])
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, {}, {}
        if self.command in ("POST", "PUT"):
            return self.upload(name, query.get("uploadType"), body)
        if name not in objects:
            return 404, {"error": {"code": 404, "message": "Not found"}}, {}
        if self.command == "DELETE":
            del objects[name]
            return 204, b"", {}
        if query.get("alt") != "media":
            return 200, self.describe(name), {}
        return self.download(objects[name][1], {"x-goog-generation": generation})

    def describe(self, name):
        generation, content = self.server.objects[name]
        sizes = {"size": str(len(content)), "generation": str(generation), "metageneration": "1"}
        return {"name": name, "bucket": NAME, "timeCreated": TIME, "updated": TIME} | sizes

    def listing(self, prefix, delimiter):
        tails = [name[len(prefix) :] for name in self.server.objects if name.startswith(prefix)]
        folders = {tail.partition("/")[0] for tail in tails if delimiter and "/" in tail}
        files = sorted(tail for tail in tails if not (delimiter and "/" in tail))
        return {
            "kind": "storage#objects",
            "items": [self.describe(prefix + file) for file in files],
            "prefixes": [f"{prefix}{folder}/" for folder in sorted(folders)],
        }

    def upload(self, name, kind, body):
        if kind == "resumable":
            name = json.loads(body or "{}").get("name", name)
            return 200, {}, {"Location": f"{self.server.url}/upload/b/{NAME}/o/{name}"}
        if kind == "multipart":
            boundary = body.strip().split()[0]
            head, content = (part.split(b"\n\n", 1)[1] for part in body.split(boundary)[1:3])
            name, body = json.loads(head)["name"], content[:-1]
        self.server.objects[name] = next(self.server.generations), body
        return 200, self.describe(name), {}

    def download(self, content, headers):
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, headers
        start, last = int(wanted[1]), min(int(wanted[2] or len(content)), len(content) - 1)
        span = {"Content-Range": f"bytes {start}-{last}/{len(content)}"}
        return 206, content[start : last + 1], headers | span

    def delete_many(self, requests):
        for name in (names := re.findall(r"DELETE \S*/o/(\S+)", requests)):
            self.server.objects.pop(unquote(name), None)
        parts = "".join("--part\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n" for _ in names)
        return 200, f"{parts}--part--".encode(), {"Content-Type": "multipart/mixed; boundary=part"}

    def log_message(self, *_):
        pass


@contextmanager
def fake_bucket(monkeypatch):
    """Its objects. Child processes find it, and ask it alone for credentials too."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        host = f"127.0.0.1:{server.server_port}"
        server.objects, server.generations = {}, itertools.count(10)
        server.lock, server.url = threading.Lock(), f"http://{host}"
        for name in ("STORAGE_EMULATOR_HOST", "TENSORSTORE_GCS_HTTP_URL"):
            monkeypatch.setenv(name, server.url)
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, host)
        monkeypatch.setenv("NO_GCE_CHECK", "true")
        monkeypatch.setenv("FSSPEC_GCS", '{"token": "anon"}')
        monkeypatch.setenv("GOOGLE_AUTH_TOKEN_FOR_TESTING", "none")
        monkeypatch.setenv("TENSORSTORE_GCS_HTTP_VERSION", "v1")
        monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # that part speaks gRPC
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.objects
        finally:
            server.shutdown()
