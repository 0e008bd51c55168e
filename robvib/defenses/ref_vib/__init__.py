"""REF-VIB and the models that its paper compares it with."""
