"""Sources for detection: Pascal VOC's XML, YOLO's text, and what they share with COCO."""
