"""Reading a report's page with no browser."""

import base64
import gzip
import json
from html.parser import HTMLParser

import numpy as np

HOSTILE = '</script><img src=x onerror=alert(1)>{{7*7}}[/bold]"'


def unpacked(value):
    if "packed" not in value:
        return value
    kind = np.dtype(f"<{value['packed']}")
    changes = np.frombuffer(gzip.decompress(base64.b64decode(value["data"])), "u1")
    return changes.cumsum(dtype="u1").reshape(kind.itemsize, -1).T.copy().view(kind).ravel()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.charts = [], [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        tag, attributes = self.tags[-1] if self.tags else ("", {})
        if text.strip() and attributes.get("type") == "application/json":
            self.charts.append(json.loads(text, object_hook=unpacked))
        elif text.strip() and tag not in ("script", "style", "title"):
            self.texts.append(text.strip())
