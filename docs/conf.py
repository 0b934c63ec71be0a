"""Sphinx configuration. `make docs` builds the site without network access."""

import sys
from pathlib import Path

import visionkit

sys.path.insert(0, str(Path(__file__).parent))

project = "visionkit"
release = visionkit.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "generate", "samples"]
exclude_patterns = ["_build"]

html_theme = "furo"
html_title = f"visionkit {release}"
html_show_copyright = False
html_copy_source = False
html_search_scorer = str(Path(__file__).with_name("search_scorer.js"))

myst_heading_anchors = 3
default_role = "code"  # docstrings put code in single backticks, as Markdown does
autodoc_preserve_defaults = True
maximum_signature_line_length = 90
toc_object_entries_show_parents = "hide"
napoleon_use_ivar = True
