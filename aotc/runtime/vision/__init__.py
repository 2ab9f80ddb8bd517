"""A vision-language model's images: from files to patches, and from patches to features."""
