"""A classifier and a regressor for scikit-learn's pipelines, searches and cross-validation."""

from trainlib.sklearn.classifier import TrainlibClassifier
from trainlib.sklearn.regressor import TrainlibRegressor

__all__ = ["TrainlibClassifier", "TrainlibRegressor"]

TrainlibClassifier.__module__ = TrainlibRegressor.__module__ = __name__  # As pickles name them.
