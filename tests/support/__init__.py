"""What the tests have in common. A test imports from here, and never from another test."""
