"""A hook of MkDocs. The manual links to files of the repository, so the site gets a page for each of those."""

import re
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
OUTWARD = re.compile(r"\]\(\.\./([^)#\s]+)\)")
LANGUAGES = {".py": "python", ".sh": "sh", ".yml": "yaml"}


def on_files(files, config):
    for path in {path for page in files.documentation_pages() for path in OUTWARD.findall(page.content_string)}:
        source = ROOT / path
        if source.is_file():  # or the link is broken, which MkDocs reports
            text = f"# {path}\n\n````{LANGUAGES.get(source.suffix, 'text')}\n{source.read_text('utf-8')}````\n"
            files.append(File.generated(config, page_of(path), content=text, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown, page, **_):
    return markdown if page.file.generated_by else OUTWARD.sub(lambda link: f"]({page_of(link[1])})", markdown)


def page_of(path):
    return f"source/{path.lstrip('.')}.md"
