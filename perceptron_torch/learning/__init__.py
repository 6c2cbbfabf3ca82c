"""The learners, which hold all training logic. Free of Lightning and scikit-learn."""
