"""The layouts of speech codecs."""
