"""The page's routes, called as its scripts call them."""

import json

import httpx2

from tests.support.servers import eventually

PASSWORD = "open sesame"


class Visitor(httpx2.Client):
    def __init__(self, address, name=None, **options):
        super().__init__(base_url=address, timeout=60, **options)
        self.arrival = self.post("/", data={"name": name, "password": PASSWORD}) if name else self.get("/")

    def upload(self, path):
        return self.post("/gradio_api/upload", files={"files": (path.name, path.read_bytes())}).json()[0]

    def event(self, name, *data, session="s", **more):
        """The response to joining, or else the event's last message."""
        (number, *_) = [own["id"] for own in self.get("/config").json()["dependencies"] if own["api_name"] == name]
        joined = self.post(
            "/gradio_api/queue/join", json={"fn_index": number, "data": data, "session_hash": session} | more
        )
        if not joined.is_success:
            return joined
        lines = self.get("/gradio_api/queue/data", params={"session_hash": session}).text.splitlines()
        return next(json.loads(line[5:]) for line in lines if '"process_completed"' in line)

    def tray(self, *paths):
        tray = self.post("/page/bench/trays").json()
        for number, path in enumerate(paths):
            self.post(
                f"/page/bench/trays/{tray}/files", params={"path": f"{number}{path.suffix}"}, content=path.read_bytes()
            )
        return tray

    def batch(self, **order):
        order = {"kind": "batch", "question": "Describe the picture.", "variants": [{}]} | order
        if (response := self.post("/page/bench/runs", json=order)).is_success:
            eventually(lambda: not self.get(f"/page/bench/runs/{response.json()}").json()["running"])
        return response
