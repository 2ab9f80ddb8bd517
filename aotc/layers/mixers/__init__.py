"""The recurrent layers of hybrid decoders, one to a file."""
