"""Cases, such as patients or parts: one prediction from several images and from table columns."""
