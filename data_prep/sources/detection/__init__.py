"""Sources for detection that have one file of boxes for each image: Pascal VOC's XML and YOLO's text."""
