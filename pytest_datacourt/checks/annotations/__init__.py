"""Checks of labels, boxes and segmentation masks."""
