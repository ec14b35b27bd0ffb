"""How Sphinx builds these pages as a site: `make docs`."""

project = "paceline"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"  # Docstrings quote code as Markdown does.
myst_heading_anchors = 3
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
napoleon_use_ivar = True  # Otherwise a named tuple's `Attributes` are each described twice.
html_theme = "furo"
html_title = "paceline"
html_show_copyright = False
