"""Settings, the stores' layout and the stages: the only part that knows the engine's runs."""
