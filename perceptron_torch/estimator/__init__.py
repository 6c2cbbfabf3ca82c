"""The scikit-learn estimators. They adapt the learners, and hold no training logic."""

from perceptron_torch.estimator.classifiers import (
    MultiLayerPerceptronClassifier,
    PerceptronClassifier,
    SigmoidPerceptronClassifier,
)

__all__ = ["MultiLayerPerceptronClassifier", "PerceptronClassifier", "SigmoidPerceptronClassifier"]
