"""A gate against data poisoning for labelled images."""
