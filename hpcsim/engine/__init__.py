"""Jobs, stores, ranks, clusters, training and reports. Knows no physics."""
