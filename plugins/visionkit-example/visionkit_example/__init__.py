"""Components for small medical images. Each is in a separate module, so that it can be imported alone."""
