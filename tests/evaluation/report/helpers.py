"""Reading a report's page with no browser."""

import json
from html.parser import HTMLParser

HOSTILE = '</script><img src=x onerror=alert(1)>{{7*7}}[/bold]"'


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
            self.charts.append(json.loads(text))
        elif text.strip() and tag not in ("script", "style", "title"):
            self.texts.append(text.strip())
