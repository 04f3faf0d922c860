"""What is stored: the artifact and its manifest."""
