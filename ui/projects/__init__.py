"""The routes behind the Projects tab, and behind the pane that shows a source."""
