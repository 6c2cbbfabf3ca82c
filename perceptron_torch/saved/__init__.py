"""The model file, and its uses: predict, evaluate and export."""
