"""A model's text as HTML. It follows CommonMark and GFM, except where they would eat what was written."""
