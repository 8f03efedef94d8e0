"""The method interface, and the weights, bundles and state that its server and subnode hooks use."""
