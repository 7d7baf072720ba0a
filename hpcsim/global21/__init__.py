"""The global 21-cm signal: models, estimators and their use on a measured spectrum."""
