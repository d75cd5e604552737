"""The API reference, from the docstrings: sphinx-build -W docs/api build/api"""

from pysoftmax import __version__ as release  # noqa: F401

project = "pysoftmax"
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"
autodoc_member_order = "bysource"
autodoc_typehints = "none"  # each docstring gives the types in words
