"""A model's text as HTML. It follows CommonMark and GitHub's additions, except where they would eat what was written."""
