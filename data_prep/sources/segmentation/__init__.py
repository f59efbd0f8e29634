"""Sources for semantic segmentation: images beside masks, and COCO's polygons."""
