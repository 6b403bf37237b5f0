"""What a browser would make of a view, worked out without one."""

from html.parser import HTMLParser


class Parsed(HTMLParser):
    def __init__(self, view):
        super().__init__()
        self.elements, self.texts = [], []
        self.figures = [block for block in view if isinstance(block, dict)]
        self.feed("".join(block for block in view if isinstance(block, str)))
        self.close()

    def handle_starttag(self, name, attributes):
        self.elements.append((name, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    @property
    def text(self):
        return " ".join(" ".join(self.texts).split())

    def all(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]
