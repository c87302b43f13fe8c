"""A mock of the Hugging Face Hub, after its documented API: one data set, whose TARs lie on a CDN of their own."""

import base64
import hashlib
import json
import re
from urllib.parse import parse_qs, quote, unquote, urlsplit

from tests.support.servers import Files

COMMIT = "c" * 40
_REPOSITORY = re.compile(r"(?:/api)?(?:/resolve-cache)?/datasets/user/set(?:/(?P<verb>[\w-]+)/(?P<revision>[^/]+))?/?")


def _json(content, status=200, **headers):
    text = json.dumps(content).encode()
    return status, {"Content-Length": len(text), "Content-Type": "application/json", **headers}, [text]


def _error(status, code):
    return _json({"error": code}, status, **{"X-Error-Code": code})


def _git_id(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


class Cdn(Files):
    """Serves only addresses that were signed since `expire` was last called, and for no other range."""

    def __init__(self, folder):
        super().__init__(folder)
        self.signature = "0%2F~"
        self.saw_token = False

    def expire(self):
        self.signature = f"{len(self.requests)}%2F~"

    def answer(self, request, body):
        self.saw_token |= "Authorization" in request.headers
        address, _, span = request.path.partition("&Range=")
        if not address.endswith(f"?Signature={self.signature}") or span not in ("", request.headers["Range"]):
            return 403, {"Content-Length": 0}, []
        return super().answer(request, body)


class Hub(Files):
    """With `token`, the data set is private, or with `gated` too, it can be listed but not read without it."""

    def __init__(self, folder, cdn):
        super().__init__(folder)
        self._cdn = cdn
        self.token = None
        self.gated = False

    def resolved(self, pattern=r"\.tar$"):
        return [path for _, path in self.requests if "/resolve/" in path and re.search(pattern, path)]

    def answer(self, request, body):
        address = urlsplit(request.path)
        found = _REPOSITORY.match(address.path)
        allowed = not self.token or request.headers.get("Authorization") == f"Bearer {self.token}"
        if not found or not (allowed or self.gated):
            return _error(401, "RepoNotFound")
        verb = found["verb"]
        name = unquote(address.path[found.end() :])
        if verb in (None, "revision"):
            return _json({"id": "user/set", "sha": COMMIT})
        if verb == "tree":
            return self._tree(name, parse_qs(address.query).get("recursive", [""])[0].lower() == "true")
        if not allowed:
            return _error(401, "GatedRepo")
        if verb in ("preupload", "commit"):
            return self._preupload(body) if verb == "preupload" else self._commit(body)
        if not (self._folder / name).is_file():
            return _error(404, "EntryNotFound")
        return (
            self._resolve(name, request.headers["Range"])
            if verb == "resolve"
            else self.file(request, self._folder / name)
        )

    def _entry(self, path):
        name = str(path.relative_to(self._folder))
        if path.is_dir():
            return {"type": "directory", "oid": "d" * 40, "size": 0, "path": name}
        data = path.read_bytes()
        entry = {"type": "file", "oid": _git_id(data), "size": len(data), "path": name}
        if path.suffix != ".tar":
            return entry
        digest = hashlib.sha256(data).hexdigest()
        pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {len(data)}\n".encode()
        return entry | {"oid": _git_id(pointer), "lfs": {"oid": digest, "size": len(data), "pointerSize": len(pointer)}}

    def _tree(self, name, recursive):
        folder = self._folder / name
        if not folder.is_dir():
            return _error(404, "EntryNotFound")
        return _json([self._entry(path) for path in sorted(folder.glob("**/*" if recursive else "*"))])

    def _resolve(self, name, span):
        entry = self._entry(self._folder / name)
        headers = {"Content-Length": 0, "X-Repo-Commit": COMMIT, "X-Linked-Etag": f'"{entry.get("lfs", entry)["oid"]}"'}
        if "lfs" in entry:
            query = f"Signature={self._cdn.signature}" + (f"&Range={span}" if span else "")
            return 302, headers | {"Location": f"{self._cdn.url}/{quote(name)}?{query}"}, []
        return 307, headers | {"Location": f"/api/resolve-cache/datasets/user/set/file/{COMMIT}/{quote(name)}"}, []

    def _preupload(self, body):
        files = json.loads(body)["files"]
        return _json(
            {"files": [{"path": file["path"], "uploadMode": "regular", "shouldIgnore": False} for file in files]}
        )

    def _commit(self, body):
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                path = self._folder / line["value"]["path"]
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(base64.b64decode(line["value"]["content"]))
            elif line["key"] == "deletedFile":
                if not (self._folder / line["value"]["path"]).exists():
                    return _error(404, "EntryNotFound")
                (self._folder / line["value"]["path"]).unlink()
        return _json({"commitUrl": f"{self.url}/datasets/user/set/commit/{COMMIT}", "commitOid": COMMIT})
