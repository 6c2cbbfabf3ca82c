"""The Lightning face: the module, its batches, and a whole run from settings to folder."""
