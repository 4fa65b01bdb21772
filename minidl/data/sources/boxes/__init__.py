"""Images with bounding boxes, for detection."""
