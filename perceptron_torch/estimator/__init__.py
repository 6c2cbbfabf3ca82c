"""The scikit-learn estimators."""

from perceptron_torch.estimator.classifiers import PerceptronClassifier

__all__ = ["PerceptronClassifier"]
