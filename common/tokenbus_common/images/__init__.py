"""What several services need of images: the model's settings, its processor, reading files, and allowed hosts."""
