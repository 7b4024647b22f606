"""Give the site the repository's layout, so that one relative link works in both.

MkDocs alone sees only docs/, and the manual also has pages at the top, and links to scripts.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File, Files


def on_files(files, config):
    root = Path(config.config_file_path).parent
    pages = [*root.glob("*.md"), *Path(config.docs_dir).rglob("*.md")]
    linked = [page.parent / path for page in pages for path in re.findall(r"\]\(([^):#]+)[#)]", page.read_text())]
    names = {os.path.relpath(path, root) for path in pages + linked if path.is_file()}
    ours = [File(name, str(root), config.site_dir, config.use_directory_urls) for name in sorted(names)]
    return Files(ours + [file for file in files if file.src_dir != config.docs_dir])
