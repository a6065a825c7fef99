"""Any other chat or vision model, through transformers."""
