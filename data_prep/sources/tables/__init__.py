"""Tables of images and labels: their text, their columns, and the images that they name."""
