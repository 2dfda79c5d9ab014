"""From the user's files to the conversations and anchors of each step."""
