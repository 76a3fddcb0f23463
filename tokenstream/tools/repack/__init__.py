"""Making tarred ASR sets that NeMo loads."""
